"""Tokens/s against the number of threads, on a whole Qwen3-30B that is all in memory."""

import statistics

from moe_infinity.memory.cores import available_cores
from moe_perf.gpu import RoutesFile, Sizes
from moe_perf.machine import cpu_name
from moe_perf.report import print_table
from moe_perf.systems import Setup
from moe_perf.systems.ours import InProcess
from moe_perf.whole_model import token_for
from moe_perf.workloads import step_rate

_ROUNDS, _NEW_TOKENS, _STREAMS, _PROMPT = 3, 12, 8, 128


def main(routes: RoutesFile = None) -> None:
    """Decode and prefill on 1, 2, 4 and more threads."""
    (path, steps), most = Sizes().whole_file(routes), available_cores()
    tokens = [token_for(step, steps) for step in range(_PROMPT)]
    starts = [[token] for token in tokens[:: _PROMPT // _STREAMS]]
    options = {"device": "cpu", "enable_prefix_caching": False}
    system = InProcess(Setup(str(path), most, None, _STREAMS, _PROMPT, "", options))
    counts = sorted({most, *(1 << at for at in range(most.bit_length()))})

    def rates(threads: int) -> tuple[float, float, float]:
        system.use_threads(threads)
        one, many = (step_rate(system.run(each, _NEW_TOKENS)) for each in (starts[:1], starts))
        return one, _STREAMS * many, _PROMPT / system.run([tokens], 1)[0]

    rounds = [[rates(threads) for threads in counts] for _ in range(_ROUNDS)]
    rows = (
        [threads, *(f"{statistics.median(x):.1f}" for x in zip(*each, strict=True))]
        for threads, *each in zip(counts, *rounds, strict=True)
    )
    columns = ["threads", "decode", f"{_STREAMS} streams", f"prefill of {_PROMPT}"]
    print_table(columns, rows, f"{cpu_name()}, {system.close()['kernels']}; medians, in tokens/s")
