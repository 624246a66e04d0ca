"""A forked child never hangs, and never harms its parent."""

import json
import os

from harness import run

PROGRAM = """
import faulthandler, json, os, pathlib, sys, threading, torch
from moe_infinity import MoE, MoEError, SamplingParams, SparseMoELayer

folder, scratch = sys.argv[1], pathlib.Path(sys.argv[2])
config = {"num_threads": 2, "offload_path": scratch / "store", "trace_path": scratch / "traces"}
model, ids = MoE(folder, config), torch.arange(3, 203)[None]
names = {"gate_proj_name": "w1", "up_proj_name": "w3", "down_proj_name": "w2"}
experts = "model.layers.0.block_sparse_moe.experts"
layer = SparseMoELayer(folder, experts, n_experts=8, topk=2, **names)
greedy = SamplingParams(temperature=0)
calls = {
    "tensors": lambda: model.generate(ids, max_new_tokens=2)[0, -2:].tolist(),
    "forward": lambda: int(model(ids).logits[0, -1].argmax()),
    "layer": lambda: layer(torch.ones(1, 44), gating_output=torch.ones(1, 8)).sum().item(),
    "text": lambda: model.generate("hello", greedy, use_tqdm=False)[0].outputs[0].token_ids,
}


def files():
    return {path: path.stat().st_mtime_ns for path in scratch.rglob("*")}


def attempt(call):
    try:
        return call()
    except MoEError as error:
        return str(error)


def hold(lock, held, done):
    with lock:
        held.set()
        done.wait()


def in_child(name, work):
    # Another thread is in the middle of a call.
    held, done = threading.Event(), threading.Event()
    threading.Thread(target=hold, args=(model._turn, held, done)).start()
    held.wait()
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(90, exit=True)
        print(json.dumps({name: work()}), flush=True)
        sys.exit()
    done.set()
    assert os.waitpid(child, 0)[1] == 0


def own_model():
    with MoE(folder, num_threads=3) as own:
        torch.ones(1 << 20).exp()
        return own.generate(ids, max_new_tokens=2)[0, -2:].tolist()


torch.set_num_threads(2)
before = {name: call() for name, call in calls.items()}
torch.ones(1 << 20).exp()  # OpenMP has a team now
written = files()
in_child("inherited", lambda: [attempt(call) for call in calls.values()])
in_child("closed", lambda: [model.close(), layer.close()])
in_child("own", own_model)
assert files() == written
assert {name: call() for name, call in calls.items()} == before
print(json.dumps({"parent": before["tensors"]}))
"""


def test_a_child_gets_an_error_or_loads_its_own(checkpoint, tmp_path):
    quiet = os.environ | {"TOKENIZERS_PARALLELISM": "false"}
    lines = run("python", "-c", PROGRAM, checkpoint, tmp_path, env=quiet).stdout.splitlines()
    seen = {name: value for line in lines for name, value in json.loads(line).items()}
    assert ["loaded before a fork" in each for each in seen["inherited"]] == [True] * 4
    assert seen["closed"] == [None, None]
    assert seen["own"] == seen["parent"]
