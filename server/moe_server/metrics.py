"""The engine's figures on Triton's metrics port. Triton's own latencies end when `execute` returns.

Those that Triton's vLLM backend also has keep its names, so that its dashboards work.
"""

import threading
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as triton

from moe_infinity.engine.request import Request
from moe_infinity.errors import CancelledError, OverloadedError, RequestError

# By their key in the engine's stats.
_COUNTERS = {
    "prompt_tokens": ("vllm:prompt_tokens_total", "Prompt tokens accepted"),
    "new_tokens": ("vllm:generation_tokens_total", "Tokens generated"),
    "prefix_cache_tokens": ("moe_prefix_cache_tokens_total", "Prompt tokens not computed again"),
    "steps": ("moe_steps_total", "Forward passes"),
    "hits": ("moe_expert_hits_total", "Experts that were in memory when needed"),
    "misses": ("moe_expert_misses_total", "Experts that were not"),
    "bytes_read": ("moe_bytes_read_total", "Bytes read into the cache"),
    "stall_seconds": ("moe_stall_seconds_total", "Time spent waiting for the disk"),
    "prefetches_used": ("moe_prefetches_used_total", "Experts prefetched, and used"),
    "prefetches_wasted": ("moe_prefetches_wasted_total", "Experts prefetched, and evicted"),
}
_GAUGES = {
    "waiting": ("moe_queue_depth", "Sequences waiting to start"),
    "running": ("moe_batch_size", "Sequences in the batch"),
    "kv_bytes": ("moe_kv_bytes", "KV memory held by running sequences"),
    "kv_capacity_bytes": ("moe_kv_capacity_bytes", "The most KV memory there can be"),
    "store_built": ("moe_store_built_ratio", "Fraction of the store that is built, 0 to 1"),
    "request_bytes": ("moe_request_bytes", "Memory of prompts, grammars and unsent output"),
    "prefix_cache_bytes": ("moe_prefix_cache_bytes", "KV memory kept for its prefixes"),
}
_HISTOGRAMS = {
    "first": ("vllm:time_to_first_token_seconds", "From arrival to the first token"),
    "each": ("vllm:time_per_output_token_seconds", "A sequence's mean time between tokens"),
    "whole": ("vllm:e2e_request_latency_seconds", "From arrival to the last token"),
}
_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0]
_OUTCOMES: dict[type, str] = {
    RequestError: "invalid",
    OverloadedError: "overloaded",
    CancelledError: "cancelled",
}


class Metrics:
    """Each update is a round trip to the server, so they are gathered and `publish`ed together."""

    def __init__(self, model: str, version: str) -> None:
        labels, kinds = {"model": model, "version": version}, triton.MetricFamily
        self._metrics: dict[str, Any] = {}  # first, so that they are deleted before their families
        self._families: list[Any] = []
        for table, kind in ((_COUNTERS, kinds.COUNTER), (_GAUGES, kinds.GAUGE)):
            for key, described in table.items():
                self._metrics[key] = self._family(*described, kind).Metric(labels)
        for key, described in _HISTOGRAMS.items():
            self._metrics[key] = self._family(*described, kinds.HISTOGRAM).Metric(labels, _SECONDS)
        requests = self._family("moe_requests_total", "Requests, by how they ended", kinds.COUNTER)
        for outcome in ("answered", "failed", *_OUTCOMES.values()):
            self._metrics[outcome] = requests.Metric(labels | {"outcome": outcome})
        self._published: dict[str, float] = {}
        self._lock = threading.Lock()
        self._events: list[tuple[str, float]] = []

    def _family(self, name: str, description: str, kind: Any) -> Any:
        self._families.append(triton.MetricFamily(name, description, kind))
        return self._families[-1]

    def refused(self, error: Exception) -> None:
        with self._lock:
            outcomes = (name for kind, name in _OUTCOMES.items() if isinstance(error, kind))
            self._events.append((next(outcomes, "failed"), 1))

    def finished(self, request: Request) -> None:
        if request.error is not None:
            self.refused(request.error)
            return
        with self._lock:
            self._events.append(("answered", 1))
            for s in request.completions:
                self._events.append(("first", s.first_token_at - request.arrived_at))
                self._events.append(("whole", s.last_token_at - request.arrived_at))
                if s.answered > 1:
                    between = (s.last_token_at - s.first_token_at) / (s.answered - 1)
                    self._events.append(("each", between))

    def publish(self, stats: Mapping[str, Any]) -> None:
        with self._lock:
            events, self._events = self._events, []
        for key, value in events:
            metric = self._metrics[key]
            (metric.observe if key in _HISTOGRAMS else metric.increment)(value)
        for key in (*_COUNTERS, *_GAUGES):
            value, before = stats.get(key) or 0, self._published.get(key, 0)
            if value != before:
                self._metrics[key].increment(value - before)
                self._published[key] = value
