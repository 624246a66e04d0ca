"""`moe-perf`"""

import dataclasses
import itertools
import json
import logging
import os
import platform
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoTokenizer

from moe_client import Client, ClientError
from moe_client.terminal import new_app
from moe_client.wire import pick_model
from moe_converter.options import explaining_errors
from moe_infinity.cache.trace import read_traces, shares_of
from moe_infinity.checkpoint.locate import locate
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError, MoEError
from moe_infinity.loading.load import load_checkpoint
from moe_infinity.loading.model import computing
from moe_infinity.memory.cores import available_cores
from moe_infinity.memory.units import mib
from moe_infinity.storage.bandwidth import disk_bandwidth
from moe_perf import (
    agents,
    cores,
    gpu,
    llama_build,
    page,
    phases,
    quality,
    ranks,
    scaling,
    scenarios,
    soak,
)
from moe_perf.analyzer import find_analyzer
from moe_perf.compare import CONTENDERS, Bench, Result, bench_contenders, check_names, ik_contenders
from moe_perf.limits import Peaks
from moe_perf.load import LoadTest, Point, input_data
from moe_perf.offload import PARTS, OffloadBench, measure, ratios
from moe_perf.replay import Recording, sweep
from moe_perf.report import chart, heat_map, print_table
from moe_perf.results import Results
from moe_perf.shapes import SHAPES, USUAL_GGUF, shape_folder, shape_gguf
from moe_perf.whole_model import WHOLE, model_file, read_routes
from moe_perf.workloads import DEFAULT_MODEL, WORKLOADS, short_prompts

log = logging.getLogger(__name__)

Output = Annotated[Path, typer.Option(help="Folder for the JSON and the chart.")]
RoutesFile = Annotated[Path, typer.Option(help="A .npy of the experts chosen, [steps, layers, k].")]
LlamaClis = Annotated[
    list[str] | None, typer.Option(help="NAME=COMMAND adds a `llama-cli` as a peer.")
]
_COMPARED = "compare.json", "compare.png"
_FOR_MODELS = {
    "systems": "ours,llama.cpp,transformers,accelerate",
    "limits": "1536MiB,resident",
    "workloads": "decode",
}
_FOR_SHAPES = {
    "systems": "ours-generate,llama.cpp",
    "limits": "resident",
    "workloads": "decode,deep4096,prefill256,prefill4096,streams8",
}
_FOR_GGUF = {
    "systems": "ours,llama.cpp",
    "limits": "resident",
    "workloads": "decode,deep4096,prefill512,prefill4096,streams8",
}

app = new_app()
for _module in (agents, cores, gpu, page, phases, quality, ranks, scaling, scenarios, soak):
    app.command(_module.__name__.rpartition(".")[2])(explaining_errors(_module.main))


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in _split(text)]
    except ValueError:
        raise ConfigError(f"expected numbers with commas between them; got {text!r}") from None


def _weights(model: str, shape: str | None, routes: Path | None, gguf: str | None) -> str | Path:
    if routes:
        return model_file(read_routes(routes), WHOLE)
    if shape:
        return shape_gguf(shape, gguf) if gguf else shape_folder(shape)
    return llama_build.gguf(locate(model), gguf) if gguf else model


@app.command()
@explaining_errors
def compare(
    model: str = DEFAULT_MODEL,
    shape: Annotated[
        str | None,
        typer.Option(help=f"In place of a model, random weights like one of: {', '.join(SHAPES)}."),
    ] = None,
    routes: Annotated[
        Path | None, typer.Option(help="In place of a model, the whole one of `offload`.")
    ] = None,
    gguf: Annotated[
        str | None, typer.Option(help="One file for every system, quantised so: Q4_K_M, IQ2_XXS...")
    ] = None,
    systems: Annotated[str | None, typer.Option(help=f"Of: {', '.join(CONTENDERS)}.")] = None,
    ik: Annotated[
        Path | None, typer.Option(help="A built tree of ik_llama.cpp, which adds the system `ik`.")
    ] = None,
    llama_bench: Annotated[
        list[str] | None,
        typer.Option(help="NAME=COMMAND adds the systems NAME, NAME-q8 and NAME-q4."),
    ] = None,
    limits: Annotated[str | None, typer.Option(help="Sizes, or `resident`.")] = None,
    workloads: Annotated[str | None, typer.Option(help=f"Of: {', '.join(WORKLOADS)}.")] = None,
    threads: int | None = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="Turns that each system takes, as a machine's speed drifts.")
    ] = 1,
    gpu_memory: Annotated[
        str | None, typer.Option(help="So much of a GPU, for ours and accelerate. Default: none.")
    ] = None,
    output: Output = Path("results"),
) -> None:
    """Tokens/s beside other systems, on the same weights and under the same memory limits."""
    gguf = gguf or USUAL_GGUF.get(shape or "")
    usual = _FOR_GGUF if gguf or routes else _FOR_SHAPES if shape else _FOR_MODELS
    peers = bench_contenders(llama_bench or []) | ik_contenders(ik)
    names = _split(systems) if systems else [*_split(usual["systems"]), *list(peers)[::3]]
    kinds = _split(workloads or usual["workloads"])
    check_names(names, CONTENDERS | peers, "system")
    check_names([shape] if shape else [], SHAPES, "shape")
    check_names(kinds, WORKLOADS, "workload")
    sizes = [
        None if text == "resident" else Config.parse(memory_limit=text).memory_limit
        for text in _split(limits or usual["limits"])
    ]
    folder = Results(output, _COMPARED)
    bench = Bench(
        locate(_weights(model, shape, routes, gguf)),
        threads or available_cores(),
        Config.parse(memory_limit=gpu_memory).memory_limit,
        CONTENDERS | peers,
    )
    for name in names:
        bench.prepare(name)
    with computing(bench.threads, None):
        peaks = Peaks.measure()
    machine = {
        "platform": platform.platform(),
        "threads": bench.threads,
        "disk_bytes_per_second": disk_bandwidth(bench.checkpoint.files[0]),
        "memory_bytes_per_second": peaks.bandwidth,
        "float32_flops": peaks.floats,
        "int8_ops": peaks.integers,
    }
    results: dict[tuple[str, int | None, str], Result] = {}
    for size, _, name in itertools.product(sizes, range(rounds), names):
        for kind, result in zip(kinds, bench.measure(name, kinds, size), strict=True):
            rates = " ".join(f"{rate:.1f}" for rate in result.rates)
            log.info("%s, %s, %s: %s", kind, _limit_name(size), name, result.failure or rates)
            results[kind, size, name] = result.after(results.get((kind, size, name)))

    def cell(kind: str, size: int | None, name: str) -> str:
        result, first = results[kind, size, name], results[kind, size, names[0]]
        if result.rate is None:
            return (result.failure or "").partition(":")[0]
        ratio = f" ({first.rate / result.rate:.2f}x)" if first.rate and result is not first else ""
        demand = bench.demands.get(name)
        share = demand and demand.share(WORKLOADS[kind], result.rate, peaks)
        return f"{result.rate:.1f}{ratio}" + (f", {share}" if share else "")

    print_table(
        ["tokens/s", "memory", *names],
        (
            [WORKLOADS[kind].title, _limit_name(size), *(cell(kind, size, name) for name in names)]
            for kind in kinds
            for size in sizes
        ),
        f"Medians; in brackets, the speed-up of {names[0]}. "
        "Disk {disk_bytes_per_second:.2e} B/s, memory {memory_bytes_per_second:.2e} B/s, "
        "float32 {float32_flops:.2e} FLOP/s, int8 {int8_ops:.2e} OP/s".format(**machine),
    )
    rows = [dataclasses.asdict(result) for result in results.values()]
    folder.write_json(
        "compare.json", {"model": shape or model, "machine": machine, "results": rows}
    )
    places = {size: float(at) for at, size in enumerate(sorted(sizes, key=lambda s: s or 1 << 62))}
    series = {
        name: [
            (x, rate) for size, x in places.items() if (rate := results[kinds[0], size, name].rate)
        ]
        for name in names
    }
    ticks = {x: _limit_name(size) for size, x in places.items()}
    title = f"{WORKLOADS[kinds[0]].title}, tokens/s"
    folder.write("compare.png", chart(series, "memory limit", title, ticks))


@app.command()
@explaining_errors
def offload(
    routes: RoutesFile,
    systems: Annotated[str, typer.Option(help="The peers.")] = "llama.cpp",
    llama_cli: LlamaClis = None,
    limits: Annotated[str, typer.Option(help="The first is the main one.")] = "6GiB,3GiB",
    throttle: Annotated[str, typer.Option(help="Bytes a second of the slow disk.")] = "500MB",
    parts: Annotated[str, typer.Option(help="To measure.")] = ",".join(PARTS),
    rounds: Annotated[int, typer.Option(min=1, help="Of the first four parts.")] = 3,
    threads: int | None = None,
    output: Output = Path("results"),
) -> None:
    """Tokens/s while paging a whole Qwen3-30B in Q4_K_M, whose weights replay real routing."""
    added, recording = bench_contenders(llama_cli or []), read_routes(routes)
    peers = [*_split(systems), *list(added)[::3]]
    check_names(peers, CONTENDERS | added, "system")
    check_names(_split(parts), PARTS, "part")
    speed, *sizes = (
        Config.parse(memory_limit=x).memory_limit or 0 for x in (throttle, *_split(limits))
    )
    if not sizes:
        raise ConfigError("--limits needs a size")
    folder = Results(output, ["offload.json"])
    bench = OffloadBench(recording, threads or available_cores(), CONTENDERS | added)
    disk = disk_bandwidth(bench.whole.checkpoint.files[0], seconds=3)
    measure(bench, _split(parts), peers, sizes, speed, rounds)
    medians = bench.medians()
    rows = [
        (x, f"{medians[x]:.4g}", " ".join(f"{v:.4g}" for v in each))
        for x, each in bench.figures.items()
    ]
    rows += [(name, why, "") for name, why in bench.failures.items()]
    print_table(["tokens/s, unless it says", "median", "rounds"], rows, f"Disk {disk:.2e} B/s")
    print_table(
        ["", "of the medians"],
        [(x, f"{v:.3g}") for x, v in ratios(medians, sizes[0], peers).items()],
    )
    folder.write_json(
        "offload.json", {"disk": disk, "figures": bench.figures, "failures": bench.failures}
    )


@app.command()
@explaining_errors
def figures(
    routes: RoutesFile,
    llama_cli: LlamaClis = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each system takes.")] = 1,
    output: Output = Path("results"),
) -> None:
    """Every figure of the manual: `offload`, `compare` on Granite, and `quality`."""
    Results(output, _COMPARED)
    offload(routes=routes, llama_cli=llama_cli, rounds=rounds, output=output)
    compare(systems="ours,llama.cpp", rounds=rounds, output=output)
    quality.main()


def _limit_name(size: int | None) -> str:
    return "resident" if size is None else mib(size)


@app.command()
@explaining_errors
def replay(
    model: str = DEFAULT_MODEL,
    routes: Annotated[
        Path | None, typer.Option(help="A recording to use; it is made if it does not exist.")
    ] = None,
    requests: Annotated[
        int, typer.Option(min=2, max=48, help="To record; half are held out.")
    ] = 48,
    new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    streams: Annotated[int, typer.Option(min=1, help="Requests that run together.")] = 1,
    shares: Annotated[str, typer.Option(help="Of the experts, cached.")] = "0.125,0.25,0.5,0.75",
    output: Output = Path("results"),
) -> None:
    """Hit rate against cache size, for our eviction policy beside LRU, LFU and Belady's."""
    sizes = _numbers(shares)
    folder = Results(output, ["replay.json", "replay.png", *["routes.npz"] * (routes is None)])
    if routes is not None and os.path.lexists(routes):
        recording = Recording.load(routes)
    else:
        checkpoint = locate(model)
        loaded = load_checkpoint(checkpoint, Config())
        prompts = short_prompts(AutoTokenizer.from_pretrained(checkpoint.folder))
        recording = Recording.make(loaded, prompts[:requests], new_tokens)
        loaded.close()
        recording.save(routes) if routes else folder.write("routes.npz", recording.to_bytes())
    rates = sweep(recording, sizes, streams)
    print_table(
        ["cached", *rates],
        ([f"{s:.1%}", *(f"{r[at]:.3f}" for r in rates.values())] for at, s in enumerate(sizes)),
    )
    folder.write_json("replay.json", {"streams": streams, "shares": sizes, "hit_rates": rates})
    series = {name: list(zip(sizes, found, strict=True)) for name, found in rates.items()}
    folder.write("replay.png", chart(series, "share of experts cached", "hit rate"))


@app.command()
@explaining_errors
def load(
    url: Annotated[str, typer.Option(help="A running server's gRPC address.")] = "localhost:8001",
    model: Annotated[str | None, typer.Option(help="Needed if it has several.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Default: the served model's.")] = None,
    modes: str = "unary,streaming",
    concurrency: Annotated[
        str, typer.Option(help="Requests in flight, level by level.")
    ] = "1,4,16",
    request_rate: Annotated[str, typer.Option(help="Requests a second, level by level.")] = "",
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 16,
    new_tokens: Annotated[int, typer.Option(min=1)] = 32,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a request.")] = 1,
    requests: Annotated[int | None, typer.Option(min=1, help="At each level.")] = None,
    output: Output = Path("results"),
) -> None:
    """Latency against throughput, by the real perf_analyzer. Its input data is kept."""
    check_names(_split(modes), ["unary", "streaming"], "mode")
    levels = [("concurrency", level) for level in _numbers(concurrency)]
    levels += [("request-rate", level) for level in _numbers(request_rate)]
    folder = Results(output, [f"{x}.json" for x in (*_split(modes), "load")] + ["load.png"])
    try:
        with Client(url) as client:
            served = pick_model(client.models(), model)
    except ClientError as error:
        raise MoEError(error) from None
    try:
        vocabulary = AutoTokenizer.from_pretrained(tokenizer or served.checkpoint)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load a tokenizer; give --tokenizer: {error}") from None
    analyzer, points = find_analyzer(), list[Point]()
    for mode in _split(modes):
        streaming = mode == "streaming"
        inputs = input_data(vocabulary, prompt_tokens, new_tokens, streaming)
        data = folder.write(f"{mode}.json", json.dumps(inputs).encode())
        test = LoadTest(analyzer, url, served.name, data, streaming, new_tokens, batch_size)
        for kind, level in levels:
            log.info("%s, %s %g", mode, kind, level)
            usual = 3 * level if kind == "concurrency" else 30 * level
            points.append(test.measure(kind, level, requests or max(6, round(usual))))
    rows = [dataclasses.asdict(point) for point in points]
    print_table(
        [
            "mode",
            "load",
            "level",
            "requests/s",
            "tokens/s",
            "first token, s",
            "median, s",
            "p95, s",
        ],
        ([v if isinstance(v, str) else f"{v:.3g}" for v in row.values()] for row in rows),
    )
    folder.write_json("load.json", rows)
    series: dict[str, list[tuple[float, float]]] = {}
    for p in points:
        series.setdefault(f"{p.mode}, by {p.kind}", []).append(
            (p.tokens_per_second, p.median_seconds)
        )
    folder.write("load.png", chart(series, "tokens/s", "median latency, s"))


@app.command()
@explaining_errors
def heatmap(
    traces: Annotated[Path, typer.Argument(help="The file at a model's trace_path.")],
    index: Annotated[
        int | None, typer.Option(help="One trace, -1 the newest. Default: all.")
    ] = None,
    output: Output = Path("results"),
) -> None:
    """Draw activation traces as a layer by expert heat map."""
    counts = read_traces(traces.expanduser())
    if index is not None and not -len(counts) <= index < len(counts):
        raise ConfigError(f"{traces} has {len(counts)} traces, and none at index {index}")
    chosen = counts if index is None else counts[[index]]
    Results(output, []).write("heatmap.png", heat_map(shares_of(chosen.sum(axis=(0, 1)))))
