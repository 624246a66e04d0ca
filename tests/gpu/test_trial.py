"""A device is used only once it has shown itself right. Otherwise the CPU is, and says why."""

import contextlib
import gc
import json
import os
import threading
from pathlib import Path

import pytest
import stand_in
import torch
from torch_kernels import TorchKernels

from harness import PROMPTS, greedy, open_files, run
from moe_infinity import MoE, MoEError
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.kernels.encodings import Encoding
from moe_server.endpoints import Endpoints
from quantising import write_pair
from tiny import load_reference, save_tiny

pytestmark = pytest.mark.ci_only


class Products(TorchKernels):
    """Off by a little, for the launches that `when` picks."""

    def __init__(self, when, factor=1.002):
        super().__init__()
        self._when, self._factor = when, factor

    def _multiply(self, x, y, table, *rest):
        super()._multiply(x, y, table, *rest)
        y *= self._factor if self._when(table, len(y)) else 1


def wrong_in(encoding):
    return Products(lambda table, _: table.units[0][0].placed.matrix.encoding is encoding)


class ShortSighted(TorchKernels):
    def attend(self, queries, kv, seen, *rest):
        near = seen._replace(starts=(seen.ends - 64).clamp(min=0))
        return super().attend(queries, kv, near, *rest)


def raising(kind, *message):
    def fail(*_, **__):
        raise kind(*message)

    return fail


def arithmetic(kernels):
    return lambda device, _: setattr(device, "arithmetic", kernels)


def failing(method, *error):
    return lambda device, patch: patch.setattr(device.arithmetic, method, raising(*error))


def damage_copies(device, patch):
    def lose(pairs):
        return stand_in.Copies(device, [(torch.zeros_like(x), y) for x, y in pairs])

    patch.setattr(device, "copy", lose)


def lose_graphs(device, patch):
    patch.setattr(device, "graph", lambda: contextlib.nullcontext(lambda: None))


def exhaust(_, patch):
    patch.setattr(TieredPager, "_measure", raising(torch.OutOfMemoryError, "CUDA out of memory"))


FAULTS = {
    "one token": (arithmetic(Products(lambda _, tokens: tokens == 1)), "for 1 tokens"),
    "many tokens": (arithmetic(Products(lambda _, tokens: tokens > 32)), "for 35 tokens"),
    "the head": (arithmetic(Products(lambda w, _: w.outputs == 259)), "CPU's in lm_head"),
    "experts": (arithmetic(Products(lambda w, _: w.inputs == 53)), "CPU's in .*experts"),
    "attention": (arithmetic(ShortSighted()), "CPU's in attention"),
    "copies": (damage_copies, "CPU's in .*experts"),
    "graphs": (lose_graphs, "CPU's in a CUDA graph"),
    "products do not compile": (failing("_multiply", SyntaxError, "ptxas"), "SyntaxError: ptxas"),
    "attention does not compile": (failing("attend", RuntimeError, "no image"), "no image"),
    "too small": (lambda device, _: setattr(device, "size", 1 << 16), "more of the GPU's memory"),
    "memory runs out": (exhaust, "out of memory"),
}


def held(device):
    device.kernels = stand_in.StandInKernels(device)  # a real one's tables go with it
    tensors = sum(type(each) is stand_in.Remote for each in gc.get_objects())
    threads = sum(thread.name.startswith("moe-") for thread in threading.enumerate())
    return {"tensors": tensors, "threads": threads, "files": open_files()}


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_falls_back_and_a_named_device_fails(
    fake, checkpoint, reference, monkeypatch, caplog, fault
):
    damage, cause = FAULTS[fault]
    damage(fake, monkeypatch)
    gc.collect()
    before = held(fake)
    with pytest.raises(MoEError, match=f"device is 'cuda', but .*{cause}") as refusal:
        MoE(checkpoint, device="cuda")
    assert held(fake) == before
    with MoE(checkpoint) as model:
        assert (held(fake)["tensors"], fake.registered) == (before["tensors"], None)
        assert greedy(model, PROMPTS[0]) == greedy(reference, PROMPTS[0])
        stats = model.stats()
    assert (model.device.type, stats["device"]) == ("cpu", None)
    assert stats["cpu_fallback"][:30] in str(refusal.value)
    assert f"running on the CPU, because {stats['cpu_fallback']}" in caplog.text


@pytest.mark.parametrize("kind", ["GPTQ", "AWQ", "MXFP4"])
def test_the_trial_meets_each_encoding_that_the_model_has(fake, tmp_path, kind):
    quantised, _ = write_pair(tmp_path, kind)
    with MoE(quantised) as model:
        assert model.stats()["cpu_fallback"] is None
        (encoding,) = model._model.plan.inventory.quantised_encodings
    fake.arithmetic = wrong_in(encoding)
    with pytest.raises(MoEError, match=encoding.name):
        MoE(quantised, device="cuda")


def test_it_meets_the_store_s_encoding_and_no_other(fake, packable, tmp_path):
    fake.arithmetic = wrong_in(Encoding.INT4)
    for quantize in ("int8", "int4"):
        with MoE(packable, quantize=quantize, offload_path=tmp_path) as model:
            assert (model.device == fake.device) == (quantize == "int8")


def test_it_allows_narrowed_products_their_rounding_and_no_more(fake, packable):
    for factor in (1.002, 1.05):
        fake.arithmetic = Products(lambda _, tokens: tokens == 70, factor)
        with MoE(packable) as model:
            assert (model.device == fake.device) == (factor < 1.01)


def test_a_failure_of_torch_s_own_kernels_is_not_taken_for_the_model_s(
    fake, checkpoint, monkeypatch
):
    def rsqrt(x):
        if x.device == fake.device:
            raise RuntimeError("no kernel image is available")
        return x**-0.5

    monkeypatch.setattr(torch, "rsqrt", rsqrt)
    with MoE(checkpoint) as model:
        assert "no kernel image" in model.stats()["cpu_fallback"]


def test_a_damaged_checkpoint_is_not_blamed_on_the_device(fake, checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(os, "preadv", raising(OSError, 5, "Input/output error"))
    with pytest.raises(MoEError, match="Input/output error"):
        MoE(checkpoint)
    assert "on the CPU" not in caplog.text


RANKS = """
import json, os, sys, stand_in, torch
from moe_infinity import MoE, MoEError
from moe_infinity.loading import load

folder, rank, results = sys.argv[1], int(os.environ["RANK"]), []
real, device = (load.wants_gpu, load.Gpu), stand_in.StandIn()
device.size = 1 << (30, 10)[rank]
standing_in = lambda _: True, lambda _: device
without = lambda _: False, lambda _: real[1](1 << 20)
for case, name in [(standing_in, "auto"), (standing_in, "cuda"), (without, "auto")]:
    load.wants_gpu, load.Gpu = case if rank else standing_in
    try:
        with MoE(folder, tensor_parallel_size=2, device=name) as model:
            answer = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8, eos_token_id=None)
            results.append([model.stats()["cpu_fallback"], answer[0, 3:].tolist()])
    except MoEError as error:
        results.append(str(error))
with open(sys.argv[2] + str(rank), "w") as file:
    json.dump(results, file)
"""


def test_ranks_leave_their_devices_together(tmp_path):
    folder = save_tiny(tmp_path / "model", "mixtral", num_key_value_heads=2)
    (program := tmp_path / "program.py").write_text(RANKS)
    meeting = "--master-addr=127.0.0.1", f"--master-port={Endpoints.unused().http}"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parent)}
    run("torchrun", "--nproc-per-node=2", *meeting, program, folder, tmp_path / "rank", env=env)
    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in (0, 1))
    too_small, named, missing = first
    assert first == second
    assert too_small[0].startswith("on rank 1, this model needs")
    assert named.startswith("device is 'cuda', but on rank 1")
    assert missing[0].startswith("on rank 1, ")
    assert too_small[1] == missing[1] == greedy(load_reference(folder), [5, 6, 7])
