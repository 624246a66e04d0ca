"""moe-perf runs and reports. Speeds are for benchmarks, so none is asserted here."""

import json
import os
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from harness import run
from moe_infinity import MoE, MoEError
from moe_infinity.cache.trace import TraceBook
from moe_infinity.checkpoint.locate import locate
from moe_infinity.kernels.abi import ffi
from moe_infinity.kernels.native import core
from moe_perf import k_quants, offload, phases, shapes
from moe_perf.analyzer import find_analyzer
from moe_perf.cgroup import Cgroup, delegate_memory, memory_cgroup
from moe_perf.cli import app
from moe_perf.compare import CONTENDERS, Bench, Contender, Result
from moe_perf.policies import belady_reads
from moe_perf.replay import Recording, sweep
from moe_perf.results import Results
from moe_perf.whole_model import NARROW, read_routes, token_for, write_model
from tiny import save_byte_tokenizer


@pytest.fixture
def moe_perf(monkeypatch):
    """The command, in this process, which has imported torch already."""
    monkeypatch.setattr("moe_converter.options.log_to_stderr", lambda: None)

    def invoke(*arguments, env=None):
        done = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert done.exit_code == 0, done.output

    return invoke


def test_compare(packable, tmp_path):
    folder = save_byte_tokenizer(shutil.copytree(packable, tmp_path / "model"))
    systems, flags = ["ours", "transformers"], ["--limits", "1GiB,100MiB", "--output", tmp_path]
    table = run(
        "moe-perf", "compare", "--model", folder, "--systems", ",".join(systems), *flags
    ).stdout
    report = json.loads((tmp_path / "compare.json").read_text())
    roomy, cramped = report["results"][:2], report["results"][2:]
    assert [(r["system"], len(r["rates"])) for r in roomy] == [(name, 5) for name in systems]
    assert [r["failure"] for r in cramped] == ["killed for memory"] * 2
    assert f"{roomy[0]['rate'] / roomy[1]['rate']:.2f}x" in table
    assert min(report["machine"][x] for x in ("disk_bytes_per_second", "int8_ops")) > 0
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


ROUTES = np.argsort(np.random.default_rng(0).random((16, 4, 128)))[:, :, :4]


@pytest.fixture(scope="module")
def replaying(tmp_path_factory):
    write_model(path := tmp_path_factory.mktemp("replaying") / "model.gguf", ROUTES, NARROW)
    return path


@pytest.mark.parametrize(("name", "error"), [("Q4_K", 0.09), ("Q6_K", 0.025)])
def test_our_k_quants_are_what_the_gguf_package_reads(name, error):
    x, kind = (
        np.random.default_rng(0).standard_normal((5, 512), np.float32),
        gguf.GGMLQuantizationType[name],
    )
    x[0] = 0
    assert (gguf.dequantize(k_quants.quantise(x, kind), kind) - x).std() < error


def test_weights_replay_their_recording_and_early_predictions_are_often_wrong(replaying):
    tokens, inputs = [token_for(step, 16) for step in range(17)], []
    with MoE(replaying, prefetch=False) as model:
        gates = [layer.mlp.gate for layer in model._model.generator.module.model.layers]
        for gate in gates:
            gate.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        logits = model(torch.tensor([tokens[:16]]), output_hidden_states=True).logits
        assert logits[0].argmax(-1).tolist() == tokens[1:]

        def agreement(layer, x):
            chosen = (x.view(16, -1) @ gates[layer].weight.T).topk(4).indices.numpy()
            return np.mean([np.isin(*pair) for pair in zip(chosen, ROUTES[:, layer], strict=True)])

        assert [agreement(layer, inputs[layer]) for layer in range(4)] == [1] * 4
        assert 0.65 < np.mean([agreement(layer, inputs[layer - 1]) for layer in (1, 2, 3)]) < 0.9
    assert belady_reads(ROUTES, 512) == len({*(ROUTES + 128 * np.arange(4)[:, None]).ravel()}) / 16


def test_offload_times_ours_and_refuses_a_peer_that_goes_astray(replaying, monkeypatch, tmp_path):
    monkeypatch.setattr(offload, "model_file", lambda *_: replaying)
    monkeypatch.chdir(tmp_path)
    script = "touch main.log; echo some other answer"
    astray = Contender("llama_cli.LlamaCli", command=("sh", "-c", script))
    bench = offload.OffloadBench(ROUTES, 1, CONTENDERS | {"astray": astray})
    offload.measure(bench, ["paging"], ["astray"], [1 << 30], throttle=0, rounds=1)
    medians = bench.medians()
    expected = medians["1024 MiB, cold: ours"] / medians["1024 MiB, warm: ours"]
    assert offload.ratios(medians, 1 << 30, ["astray"]) == {"cold, of warm": expected}
    assert medians["1024 MiB, warm: hit rate"] == 1
    assert "its token 0 is b'so" in bench.failures["1024 MiB: astray"]
    assert not (tmp_path / "main.log").exists()


def test_each_system_names_the_files_that_it_reads(packable, tmp_path):
    checkpoint = locate(save_byte_tokenizer(shutil.copytree(packable, tmp_path / "model")))
    folders = [tmp_path / "one", tmp_path / "two"]
    bench = Bench(checkpoint, 1, offload_paths=folders)
    for name, pattern in (("ours", "*.lossless.store"), ("ours-int8", "*.int8.store")):
        assert bench.disks(name) == [path for x in folders for path in x.glob(pattern)]
        assert len(bench.disks(name)) == 2
    assert bench.disks("ours-no-store") == bench.disks("transformers") == [checkpoint.files[0]]


@pytest.mark.parametrize(
    ("routes", "cause"),
    [(np.zeros((4, 8)), "as [steps, layers, k]"), (np.zeros((5, 8, 2)), "5 steps, which does not")],
)
def test_offload_names_what_is_wrong_with_a_recording(tmp_path, routes, cause):
    np.save(tmp_path / "routes.npy", routes)
    with pytest.raises(MoEError, match=re.escape(cause)):
        read_routes(tmp_path / "routes.npy")


def test_rounds_are_pooled_and_a_failure_stands():
    first, second = (Result("a", "b", None, r[0], r, peak) for r, peak in (([1], 9), ([3, 5], 7)))
    assert second.after(first.after(None)) == Result("a", "b", None, 3, [1, 3, 5], 9)
    failed = Result("a", "b", None, None, failure="timed out")
    assert failed.after(first) == second.after(failed) == failed


def test_the_cgroup_really_limits():
    for size, status in ((10, 0), (200, -9)):
        with memory_cgroup(100 << 20) as group:
            command = group.command([sys.executable, "-c", f"b'x' * ({size} << 20)"])
            assert subprocess.run(command, timeout=60).returncode == status
        assert not group.folder.exists()


def test_cgroup_v2_files(tmp_path):
    (tmp_path / "cgroup.subtree_control").write_text("cpu\n")
    assert delegate_memory(tmp_path) == delegate_memory(tmp_path / "moe-perf") == tmp_path
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+memory"
    (tmp_path / "memory.swap.max").write_text("max")
    (tmp_path / "memory.events").write_text("oom 3\noom_kill 2\n")
    Cgroup(tmp_path, v1=False).limit(4096)
    assert [(tmp_path / name).read_text() for name in ("memory.max", "memory.swap.max")] == [
        "4096",
        "0",
    ]
    assert Cgroup(tmp_path, v1=False).kills() == 2


def test_load_sweeps_with_the_real_perf_analyzer(moe_perf, server, tmp_path):
    levels = "--concurrency", "1,3", "--request-rate", 20, "--requests", 6, "--new-tokens", 5
    moe_perf("load", "--url", server.url, *levels, "--output", tmp_path)
    points = json.loads((tmp_path / "load.json").read_text())
    assert [(p["mode"], p["level"]) for p in points] == [
        (m, level) for m in ("unary", "streaming") for level in (1, 3, 20)
    ]
    assert all(p["first_token_seconds"] < p["median_seconds"] for p in points[3:])
    assert (tmp_path / "load.png").exists()


def test_a_level_is_run_again_when_perf_analyzer_leaves_an_empty_export(moe_perf, server, tmp_path):
    real, forgetful = find_analyzer(), tmp_path / "perf_analyzer"
    forgetful.write_text(
        "#!/bin/sh\nfor last; do :; done\n"
        'if [ "$1" != --version ] && mkdir "$0.failed" 2> /dev/null; then : > "$last"; exit; fi\n'
        f'exec "{real.path}" "$@"\n'
    )
    forgetful.chmod(0o755)
    environment = real.environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    flags = "--concurrency", 1, "--requests", 6, "--new-tokens", 5, "--output", tmp_path
    moe_perf("load", "--url", server.url, *flags, env=environment)
    assert (tmp_path / "perf_analyzer.failed").exists()
    assert len(json.loads((tmp_path / "load.json").read_text())) == 2


def test_results_replace_only_their_own_unedited_files(tmp_path):
    for data in (b"first", b"second"):
        Results(tmp_path, ["a.json"]).write("a.json", data)
    results = Results(tmp_path, ["a.json"])
    assert (tmp_path / "a.json").read_bytes() == b"second"
    (tmp_path / "a.json").write_bytes(b"second, with my notes")
    with pytest.raises(MoEError, match="in the way"):
        results.write("a.json", b"third")
    assert (tmp_path / "a.json").read_bytes() == b"second, with my notes"


def test_replay_and_heat_map(moe_perf, checkpoint, tmp_path):
    flags = "--model", checkpoint, "--requests", 4, "--new-tokens", 8, "--shares", "0.25,1"
    moe_perf("replay", *flags, "--output", tmp_path)
    rates = json.loads((tmp_path / "replay.json").read_text())["hit_rates"]
    assert all(
        rates["Belady"][0] >= small and large == rates["LRU"][1] for small, large in rates.values()
    )
    recording = Recording.load(tmp_path / "routes.npz")
    assert sweep(recording, [0.25, 1], streams=1) == rates
    book = TraceBook(4, 8, 9, tmp_path / "traces")
    book.add(recording.trace_of(*recording.requests[0]))
    book.save()
    moe_perf("heatmap", tmp_path / "traces", "--output", tmp_path)
    assert (tmp_path / "heatmap.png").read_bytes().startswith(b"\x89PNG")


def test_the_critical_path_is_modelled_from_every_phase(packable):
    assert (phases.makespan([3, 1, 1, 2], 2), phases.makespan([3, 1], 16)) == (4, 3)
    with MoE(packable) as model:
        found, layers = phases.critical_path(model, 200, 16), model.config.num_hidden_layers
    count, items, alone, shared = found["attend_items"]
    assert (count, items) == (layers, 4 * model.config.num_key_value_heads)
    assert alone / 16 < shared < alone
    assert core().moe_time_items(ffi.NULL, 0) == 0


def test_a_shape_s_experts_are_repeated_under_routers_of_their_own(replaying, tmp_path):
    shapes.repeat_experts(replaying, tmp_path / "more.gguf", 130, 3)
    before, after = (gguf.GGUFReader(x).tensors for x in (replaying, tmp_path / "more.gguf"))
    for old, new in zip(before, after, strict=True):
        if "_exps" in old.name:
            assert np.array_equal(new.data, np.concatenate([old.data, old.data[:2]]))
    with MoE(tmp_path / "more.gguf", prefetch=False) as model:
        assert (model.config.num_experts, model.config.num_experts_per_tok) == (130, 3)
