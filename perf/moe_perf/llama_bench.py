"""Any `llama-bench` as a system, such as that of a fork. It makes up its own prompts,
and decodes random tokens, so replayed routing needs `llama-cli` in its place."""

import json
import random
import re
import string
import subprocess
from collections.abc import Sequence
from pathlib import Path

from moe_perf.workloads import Workload

_ONE_TOKEN_WORDS = [*string.ascii_letters, "the", "of", "and", "to", "in", "is", "for", "it"]


def _test(workload: Workload) -> tuple[int, int]:
    """Prompt tokens, and new ones."""
    return workload.prompt_length or 0, 0 if workload.is_prefill else workload.new_tokens - 1


def _flags(workload: Workload, is_fork: bool) -> list[str]:
    prompt, new = _test(workload)
    if not (prompt and new):
        return ["-p", str(prompt), "-n", str(new)]
    deep = ["-n", "0", "-gp", f"{prompt},{new}"] if is_fork else ["-n", str(new), "-d", str(prompt)]
    return ["-p", "0", *deep]


def _greedy_flags(workload: Workload) -> list[str]:
    prompt, new = _test(workload)
    words = random.Random(0).choices(_ONE_TOKEN_WORDS, k=prompt or 8)
    sizes = ["-n", str(new + 1), "-c", str(len(words) + new + 64)]
    return ["-p", " ".join(words), *sizes, "--temp", "0", "--ignore-eos", "--no-warmup"]


def command_for(
    command: Sequence[str], weights: Path, threads: int, workload: Workload
) -> list[str] | None:
    """None for several streams, which it cannot measure."""
    if workload.streams > 1:
        return None
    if Path(command[0]).name == "llama-cli":
        return [*command, "-m", str(weights), "-t", str(threads), *_greedy_flags(workload)]
    usage = subprocess.run([command[0], "--help"], capture_output=True, text=True).stdout
    common = ["-m", str(weights), "-t", str(threads), "-r", str(workload.runs), "-o", "json"]
    return [*command, *common, *_flags(workload, is_fork="-gp " in usage)]


def rates(output: str, workload: Workload) -> list[float]:
    """A fork's loader prints into the middle of the JSON, so only this one list is read."""
    if timed := re.findall(r"eval time =.*?([0-9.]+) tokens per second", output):  # llama-cli
        return [float(timed[0 if workload.is_prefill else -1])]
    (samples,) = re.findall(r'"samples_ts": (\[.*?\])', output)
    return [float(rate) for rate in json.loads(samples)]
