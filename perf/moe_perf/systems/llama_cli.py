"""A `llama-cli`, such as that of a fork, timed by when it prints each token of a known answer."""

import os
import subprocess
import time
from typing import Any

from moe_perf.systems import Setup


class LlamaCli:
    """It has one long answer to the text `prompt`. Each run takes the next tokens of that, whose
    texts are `answer`, over and over."""

    def __init__(self, setup: Setup) -> None:
        sizes = "-t", setup.threads, "-n", -1, "-c", 1024, "-p", setup.options["prompt"]
        greedy = "--temp", 0, "--ignore-eos", "--no-warmup", "--no-display-prompt"
        command = *setup.options["command"], "-m", os.path.abspath(setup.weights), *sizes, *greedy
        self._answer, self._done = [text.encode() for text in setup.options["answer"]], 0
        # It writes a log where it runs.
        self._process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, cwd=setup.scratch
        )

    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        assert self._process.stdout
        times, start = [], time.perf_counter()
        for at in range(self._done, self._done + new_tokens):
            expected = self._answer[at % len(self._answer)]
            if (found := self._process.stdout.read(len(expected))) != expected:
                self.close()
                raise RuntimeError(f"its token {at} is {found!r}, and not {expected!r}")
            times.append(time.perf_counter() - start)
        self._done += new_tokens
        return times

    def counters(self) -> dict[str, float]:
        return {}

    def close(self) -> dict[str, Any]:
        self._process.kill()
        self._process.communicate()
        return {}
