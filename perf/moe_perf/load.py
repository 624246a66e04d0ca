"""Drive a running server with perf_analyzer, one load level at a time."""

import json
import math
import os
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_client.names import GRPC_KEY_HEADER, KEY_VARIABLE, STREAM_SUFFIX
from moe_infinity.errors import MoEError
from moe_perf.analyzer import Analyzer
from moe_perf.workloads import long_prompt

_PROMPTS = 256  # enough that a run seldom sends one twice, which the prefix cache would flatter
_TRIES = 3  # on a busy machine, perf_analyzer has ended with status 0 and an empty export


def input_data(
    tokenizer: Any, prompt_tokens: int, new_tokens: int, streaming: bool, count: int = _PROMPTS
) -> dict[str, Any]:
    """perf_analyzer's --input-data. Its shapes leave out the batch dimension, and it batches only
    rows of one shape."""

    def tensor(content: Sequence[object]) -> dict[str, Any]:
        return {"content": list(content), "shape": [len(content)]}

    options = json.dumps({"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True})
    common = (
        {"stream": [True]}
        if streaming
        else {"tensor_of_seq_len": tensor([0] * new_tokens), "temperature": tensor([0.0])}
    )
    return {
        "data": [
            {"input_ids": tensor(long_prompt(tokenizer, prompt_tokens, seed)), **common}
            | {"sampling_parameters": [options]}
            for seed in range(count)
        ]
    }


@dataclass(frozen=True)
class Point:
    mode: str  # "unary" or "streaming"
    kind: str  # "concurrency" or "request-rate"
    level: float
    requests_per_second: float
    tokens_per_second: float
    first_token_seconds: float  # median; for a unary call, the whole answer
    median_seconds: float
    p95_seconds: float


@dataclass(frozen=True)
class LoadTest:
    analyzer: Analyzer
    url: str
    model: str  # the unary model's name
    data: Path
    streaming: bool
    new_tokens: int
    batch_size: int = 1

    def measure(self, kind: str, level: float, requests: int) -> Point:
        """Send so many requests, and time them from the first one's start to the last one's end."""
        with tempfile.TemporaryDirectory() as scratch:
            export, key = Path(scratch) / "profile.json", os.environ.get(KEY_VARIABLE)
            command: list[str | Path] = [
                self.analyzer.path,
                "-i",
                "grpc",
                "-u",
                self.url,
                "--async",
                "-m",
                self.model + STREAM_SUFFIX * self.streaming,
                *["--streaming"] * self.streaming,
                *(["-H", f"{GRPC_KEY_HEADER}:{key}"] if key else []),
                "--input-data",
                self.data,
                "-b",
                str(self.batch_size),
                f"--{kind}-range={level:g}",
                f"--request-count={max(requests, math.ceil(level))}",  # it refuses fewer
                "--profile-export-file",
                export,
            ]
            for _ in range(_TRIES):
                export.unlink(missing_ok=True)  # it refuses a path that exists
                done = subprocess.run(
                    command, env=self.analyzer.environment, capture_output=True, text=True
                )
                if is_written := export.exists() and export.stat().st_size > 0:
                    break
            if done.returncode or not is_written:
                raise MoEError(
                    f"perf_analyzer failed: {(done.stderr or done.stdout)[:600].strip()}"
                )
            (experiment,) = json.loads(export.read_bytes())["experiments"]
        calls = [(r["timestamp"], r["response_timestamps"]) for r in experiment["requests"]]
        seconds = (max(ends[-1] for _, ends in calls) - min(start for start, _ in calls)) / 1e9
        latencies = sorted((ends[-1] - start) / 1e9 for start, ends in calls)
        return Point(
            "streaming" if self.streaming else "unary",
            kind,
            level,
            requests_per_second=len(calls) / seconds,
            tokens_per_second=len(calls) * self.batch_size * self.new_tokens / seconds,
            first_token_seconds=statistics.median((ends[0] - start) / 1e9 for start, ends in calls),
            median_seconds=statistics.median(latencies),
            p95_seconds=latencies[int(0.95 * len(latencies))],
        )
