"""Refuse a model that could not run before its weights are downloaded. Imports torch only then."""

import logging
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

from moe_infinity.checkpoint.locate import Checkpoint, download, find
from moe_infinity.config import Config
from moe_infinity.errors import CheckpointError, StorageError
from moe_infinity.memory.units import mib

if TYPE_CHECKING:
    from moe_infinity.checkpoint.headers import Headers

log = logging.getLogger(__name__)


def obtain(model: str | os.PathLike[str], config: Config, *, apart: bool = False) -> Checkpoint:
    """`apart` checks in another process, so that this one stays small."""
    checkpoint = find(model, config.revision, with_code=config.trust_remote_code)
    if checkpoint.missing:
        log.info("Checking that %s can run here", checkpoint.name)
    if checkpoint.missing and apart:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(check, checkpoint, config).result()
    elif checkpoint.missing:
        check(checkpoint, config)
    if checkpoint.missing:
        log.info("Downloading %s", checkpoint.name)
    return download(checkpoint)


def check(checkpoint: Checkpoint, config: Config, *, on_this_machine: bool = True) -> None:
    """From the config and the tensors' headers. PyTorch's files have none to ask for."""
    from moe_infinity.checkpoint.headers import bytes_to_download, has_remote_headers, headers_of
    from moe_infinity.distributed.ranks import Ranks
    from moe_infinity.hf.load.skeleton import BUILDING, build_skeleton
    from moe_infinity.loading.inventory import take_inventory
    from moe_infinity.loading.plan import Plan

    if not has_remote_headers(checkpoint):
        return
    headers = headers_of(checkpoint)
    with BUILDING:
        skeleton = build_skeleton(checkpoint, headers, config.trust_remote_code)
        if on_this_machine and config.tensor_parallel_size == 1 and config.gpu_index is None:
            Plan.of(skeleton, config, Ranks()).check()
        else:
            take_inventory(skeleton, config.quantize, Ranks())
    check_text(checkpoint, headers, config)
    existing = next(folder for folder in checkpoint.files[0].parents if folder.exists())
    size, free = bytes_to_download(headers), shutil.disk_usage(existing).free
    if on_this_machine and size > free:
        raise StorageError(
            f"{checkpoint.name} needs {mib(size)} to download, and {existing} has {mib(free)} "
            "free; make room, or set HF_HOME to a larger disk"
        )


def check_text(checkpoint: Checkpoint, headers: "Headers", config: Config) -> None:
    """A checkpoint that has no tokenizer at all is meant for token ids, and passes."""
    from moe_infinity.hf.tokenizer import has_tokenizer, load_tokenizer

    file = None if isinstance(headers, dict) else headers
    try:
        if has_tokenizer(checkpoint, file):
            load_tokenizer(checkpoint, config.trust_remote_code, file)
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise CheckpointError(
            f"{checkpoint.name} could not take or give text: {error}. To run it on token ids "
            "alone, fetch it with `hf download` first"
        ) from None
