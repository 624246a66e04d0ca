"""A GPU beside this host's CPU and beside Accelerate, on checkpoints that it writes itself."""

import dataclasses
import logging
import multiprocessing
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moe_infinity.config import cache_folder
from moe_infinity.gpu import device
from moe_infinity.memory.cores import available_cores
from moe_infinity.memory.units import MIB
from moe_infinity.storage.bandwidth import disk_bandwidth
from moe_perf import whole_model
from moe_perf.machine import cpu_name
from moe_perf.peak import peak_bytes
from moe_perf.report import print_table
from moe_perf.results import Results
from moe_perf.shapes import GRANITE, granite_folder
from moe_perf.systems import Setup, System
from moe_perf.systems.generate import Accelerate
from moe_perf.systems.ours import InProcess
from moe_perf.workloads import step_rate

log = logging.getLogger(__name__)

Figures = dict[str, Any]
RoutesFile = Annotated[
    Path | None, typer.Option(help="A .npy of the experts chosen. Default: made-up ones.")
]


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of the published figures."""

    widths: whole_model.Widths = whole_model.WHOLE
    routes: tuple[int, int, int] = 128, 48, 6  # steps, layers and k, if there is no recording
    vocabulary: int = 151936
    host: int = 6144 * MIB
    device: int = 8192 * MIB
    prompt: int = 4096
    streams: int = 16
    granite: dict[str, Any] = field(default_factory=lambda: GRANITE)
    granite_device: int = 1024 * MIB
    new_tokens: int = 24

    def whole_file(self, routes: Path | None) -> tuple[Path, int]:
        """And the steps of routing that it replays."""
        recording = (
            whole_model.read_routes(routes) if routes else whole_model.made_up_routes(*self.routes)
        )
        return whole_model.model_file(recording, self.widths, self.vocabulary), len(recording)


def _whole(system: System, sizes: Sizes, steps: int) -> Iterator[tuple[str, float]]:
    def tokens(first: int, count: int) -> list[int]:
        return [whole_model.token_for(step, steps) for step in range(first, first + count)]

    yield "decode, cold", step_rate(system.run([tokens(0, 1)], steps))
    yield "decode, warm", step_rate(system.run([tokens(0, 1)], steps))
    starts = [tokens(steps * at // sizes.streams, 1) for at in range(sizes.streams)]
    yield (
        f"{sizes.streams} streams",
        sizes.streams * step_rate(system.run(starts, sizes.new_tokens)),
    )
    # Prompts that begin alike would share a prefix.
    runs = [system.run([tokens(first, sizes.prompt)], sizes.new_tokens) for first in (1, 2)]
    yield f"prefill of {sizes.prompt}, first", sizes.prompt / runs[0][0]
    yield f"prefill of {sizes.prompt}, second", sizes.prompt / runs[1][0]
    yield f"decode, {sizes.prompt} deep", step_rate(runs[1])


def _granite(system: System, sizes: Sizes, _: int) -> Iterator[tuple[str, float]]:
    draw, vocabulary = random.Random(0), range(sizes.granite["vocab_size"])
    rates = [
        step_rate(system.run([draw.sample(vocabulary, 20)], sizes.new_tokens)) for _ in range(4)
    ]
    yield "decode", statistics.median(rates[1:])


Workloads = Callable[[System, Sizes, int], Iterator[tuple[str, float]]]


def _measure(
    kind: Callable[[Setup], System],
    setup: Setup,
    on_device: int,
    workloads: Workloads,
    sizes: Sizes,
    steps: int,
) -> Figures:
    """In a process of its own."""
    options = setup.options | {"device": "cuda" if on_device else "cpu"}
    if on_device:
        options["device_memory_ratio"] = min(1, on_device / device.Gpu(0).free_bytes())
    system = kind(dataclasses.replace(setup, options=options))
    rates = dict(workloads(system, sizes, steps))
    peaks = {"host": peak_bytes(), "device": torch.cuda.max_memory_reserved() if on_device else 0}
    return {"tokens/s": rates, "peak_bytes": peaks, "stats": system.close()}


def compare(
    routes: Path | None, output: Path, sizes: Sizes, peer: Callable[[Setup], System] = Accelerate
) -> None:
    folder, threads = Results(output, ["gpu.json"]), available_cores()
    report: Figures = {"gpu": device.Gpu(0).name, "cpu": cpu_name(), "threads": threads}
    (whole, steps), granite = sizes.whole_file(routes), granite_folder(sizes.granite)
    report |= {"routes": routes and routes.name, "disk_bytes_per_second": disk_bandwidth(whole)}
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        large = Setup(str(whole), threads, sizes.host, sizes.streams, sizes.prompt, scratch)
        small = Setup(str(granite), threads, None, 1, 0, scratch, {"offload_path": scratch})
        runs = {
            ("Qwen3-30B", "GPU"): (InProcess, large, sizes.device, _whole),
            ("Qwen3-30B", "CPU"): (InProcess, large, 0, _whole),
            ("Granite", "GPU"): (InProcess, small, sizes.granite_device, _granite),
            ("Granite", "Accelerate"): (peer, small, sizes.granite_device, _granite),
        }
        for (model, name), run in runs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(_measure, *run, sizes, steps).result()
            log.info("%s, %s: %s", model, name, found["tokens/s"])
            report.setdefault(model, {})[name] = found
            folder.write_json("gpu.json", report)
    rows = (
        [f"{model}, {what}", f"{ours:.1f}", f"{name}: {other:.1f}", f"{ours / other:.1f}x"]
        for model, name in runs
        if name != "GPU"
        for what, ours in report[model]["GPU"]["tokens/s"].items()
        for other in [report[model][name]["tokens/s"][what]]
    )
    title = "{gpu}; {cpu}, {threads} threads; disk {disk_bytes_per_second:.2e} B/s".format(**report)
    print_table(["tokens/s", "GPU", "beside", "speed-up"], rows, title)


def main(
    routes: RoutesFile = None,
    output: Annotated[Path, typer.Option(help="Folder for the JSON.")] = Path("results"),
) -> None:
    """A GPU beside the CPU on a whole Qwen3-30B, and beside Accelerate on Granite's shape."""
    compare(routes, output, Sizes())
