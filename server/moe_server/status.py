"""The engine as the page shows it. All of this is worked out only when somebody asks."""

from typing import Any

import numpy as np

from moe_infinity.engine.engine import Engine
from moe_infinity.kernels import native
from moe_infinity.loading.model import LoadedModel
from moe_infinity.memory.host import available_bytes
from moe_server.activity import Activity, Period, Stats
from moe_server.advice import Circumstances, advise
from moe_server.responses import progress_fields

_FADE_SECONDS = 1.0  # as often as the page asks
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_CACHED = 1


def status(engine: Engine, activity: Activity) -> dict[str, Any]:
    """docs/chat.md describes each key."""
    model, stats, period = engine.model, engine.stats(), activity.recent()
    directory, flags = model.pager.directory, model.pager.levels[-1].view(_FADE_SECONDS)
    digits = _HEX[flags].tobytes().decode()
    layers = (directory.keys[layer] for layer in directory.trace_rows)
    memory = _memory(model, int(np.count_nonzero(flags & _CACHED)))
    return {
        "experts": [digits[keys.start : keys.stop] for keys in layers],
        "memory": memory,
        "recent": period and _recent(period),
        "running": stats["running"],
        "waiting": stats["waiting"],
        "prefills": list(map(progress_fields, engine.prefills.current())),
        "advice": advise(period, _circumstances(model, stats, memory)),
    }


def _memory(model: LoadedModel, cached: int) -> dict[str, int]:
    plan, budget = model.plan, model.statistics.host_budget
    parts = {
        "runtime": budget.fixed - plan.dense_on_host,
        "dense": plan.dense_on_host,
        "kv": budget.reserved,
        "experts": min(cached * plan.mean_slot_size, budget.limit - budget.fixed - budget.reserved),
    }
    return parts | {"free": budget.limit - sum(parts.values())}


def _recent(period: Period) -> dict[str, Any]:
    return {
        "tokens_per_second": period.rate("new_tokens"),
        "prompt_tokens_per_second": period.rate("prefill_tokens"),
        "bytes_per_second": period.rate("bytes_read"),
        "hit_rate": period.hit_rate,
        "tokens": period.counts["new_tokens"] + period.counts["prefill_tokens"],
        "seconds": period.spent,
    }


def _circumstances(model: LoadedModel, stats: Stats, memory: dict[str, int]) -> Circumstances:
    budget, plan, config = stats["budget"], model.plan, model.config
    return Circumstances(
        absent_bytes=max(0, budget["experts"] - budget["slots"]) * plan.mean_slot_size,
        spare_bytes=int(config.host_memory_ratio * available_bytes()) - memory["free"]
        if config.memory_limit
        else 0,
        kv_bytes=0 if model.gpu else stats["kv_bytes"],
        cache_bytes=memory["experts"],
        is_building_store=stats["store_built"] is not None and stats["store_built"] < 1,
        is_batch_full=stats["running"] >= config.max_batch_size and stats["waiting"] > 0,
        idle_cores=max(0, model.generator.ranks.cores - model.threads),
        has_c_core=native.available(),
        is_quantised=bool(config.quantize or plan.inventory.quantised_encodings),
        on_gpu=model.gpu is not None,
    )
