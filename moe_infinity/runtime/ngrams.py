"""Which rows of a table of n-grams a step needs. Both executors read them from the disk."""

import numpy as np
import torch

from moe_infinity.model.ops import EmbedNgrams
from moe_infinity.state.batch import Batch
from moe_infinity.state.kinds import NGRAM_TOKENS


def ngram_rows(op: EmbedNgrams, batch: Batch) -> list[int]:
    """Each token's, head by head. It updates the sequences' last tokens, so ask once for a step."""
    kept, hashes = len(op.multipliers) - 1, []
    for segment in batch.segments:
        own = torch.tensor(segment.tokens, device=batch.memory.device)
        tokens = batch.continued(segment, op.layer, NGRAM_TOKENS, own, op.separator).cpu().numpy()
        back = np.lib.stride_tricks.sliding_window_view(tokens, kept + 1)[:, ::-1].copy()
        back[:, 1:][np.logical_or.accumulate(back[:, 1:] == op.separator, axis=1)] = op.separator
        hashes.append(np.bitwise_xor.accumulate(back * op.multipliers, axis=1)[:, 1:])
    by_head = np.concatenate(hashes).repeat(len(op.sizes) // kept, axis=1)
    rows: list[int] = (by_head % op.sizes + op.offsets).flatten().tolist()
    return rows
