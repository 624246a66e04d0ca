"""From a checkpoint to a running model."""

import contextlib
import functools
import logging
import os
from contextlib import ExitStack

from moe_infinity.checkpoint.headers import headers_of
from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import ConfigError
from moe_infinity.gpu.device import DeviceError, Gpu, release_memory, wants_gpu
from moe_infinity.hf.load.skeleton import BUILDING, build_skeleton
from moe_infinity.loading.assemble import assemble
from moe_infinity.loading.device_trial import on_every_rank
from moe_infinity.loading.model import LoadedModel, computing
from moe_infinity.loading.preflight import obtain
from moe_infinity.loading.weights import Context, open_weights
from moe_infinity.storage.source import CheckpointSource

log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str], config: Config, *, prefer_store: bool = False
) -> LoadedModel:
    """With `prefer_store`, a config that does not mention `offload_path` gets a store in the user's
    cache folder, if that would shrink the weights and the disk has room. GGUF gets none. A
    lossless store is then built while the model answers from the checkpoint."""
    return load_checkpoint(obtain(model, config), config, prefer_store=prefer_store)


def load_checkpoint(
    checkpoint: Checkpoint, config: Config, *, prefer_store: bool = False
) -> LoadedModel:
    attempt = functools.partial(_load, checkpoint, config, prefer_store)
    with contextlib.closing(Ranks(config.tensor_parallel_size, on_gpus=True)) as ranks:
        on_gpu = any(ranks.gather(wants_gpu(config)))
    if not on_gpu:
        return attempt(on_gpu=False)
    try:
        return attempt(on_gpu=True)
    except DeviceError as error:
        reason = str(error)
    release_memory()
    if config.device != "auto":
        raise ConfigError(f"device is {config.device!r}, but {reason}; use 'cpu' or 'auto'")
    log.warning("warning: running on the CPU, because %s", reason)
    return attempt(on_gpu=False, cpu_fallback=reason)


def _load(
    checkpoint: Checkpoint,
    config: Config,
    prefer_store: bool,
    on_gpu: bool,
    cpu_fallback: str | None = None,
) -> LoadedModel:
    with ExitStack() as resources:
        origin = resources.enter_context(contextlib.closing(CheckpointSource(checkpoint)))
        with BUILDING, origin.reading():
            skeleton = build_skeleton(checkpoint, headers_of(checkpoint), config.trust_remote_code)
        ranks, gpu = Ranks(config.tensor_parallel_size, on_gpus=on_gpu), None
        resources.callback(ranks.close)
        if on_gpu:
            with on_every_rank(ranks):
                gpu = Gpu((config.gpu_index or 0) + ranks.index % ranks.on_this_host)
        context = Context(origin, config, ranks, gpu, resources)
        with computing(config.num_threads or ranks.cores, gpu), origin.reading():
            with context.judging_gpu():
                wants_store = prefer_store and not checkpoint.is_gguf
                weights = open_weights(context, skeleton, wants_store, in_background=prefer_store)
            return assemble(context, skeleton, weights, prefer_store, cpu_fallback)
