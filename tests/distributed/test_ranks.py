"""Two ranks equal one."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from harness import GRANITE, PROMPTS, greedy, run, wait_for
from moe_client import Client, ClientError
from moe_infinity import MoE, MoEError
from moe_infinity.distributed.sharding import plan_cuts
from moe_server.endpoints import Endpoints
from serving import serve
from tiny import load_reference, save_tiny, tiny_model

FAMILIES = {
    "mixtral": {"num_key_value_heads": 2},
    "llama": {"num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True},
    "bloom": {},
    "qwen3_moe": {"num_key_value_heads": 2},
    "gpt_oss": {"num_key_value_heads": 2},
}
PROGRAM = """
import json, os, sys, torch
from moe_infinity import MoE
results = []
for folder, prompt in json.loads(sys.argv[1]):
    torch.manual_seed(int(os.environ["RANK"]))
    with MoE(folder, {"tensor_parallel_size": 2, "dtype": "float32"}) as model:
        ids, options = torch.tensor([prompt]), {"max_new_tokens": 8, "eos_token_id": None}
        outputs = [model.generate(ids, do_sample=s, **options) for s in (False, True)]
        tokens = [output[0, -8:].tolist() for output in outputs]
        results.append([*tokens, model.stats()["budget"]["experts"], model._model.plan.dense_bytes])
with open(sys.argv[2] + os.environ["RANK"], "w") as file:
    json.dump(results, file)
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    return {name: save_tiny(root / name, name, **sizes) for name, sizes in FAMILIES.items()}


def check_results(tmp_path, cases):
    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in (0, 1))
    for (folder, prompt), one, other in zip(cases, first, second, strict=True):
        with MoE(folder, {"dtype": "float32"}) as alone:
            assert one[0] == other[0] == greedy(alone, prompt), folder
            assert one[1] == other[1]  # sampled, from different seeds
            assert one[2] == other[2] == alone.stats()["budget"]["experts"] // 2
            assert one[3] < (0.51 if folder == GRANITE else 1) * alone._model.plan.dense_bytes


def test_under_torchrun(folders, tmp_path):
    cases = [(str(folder), PROMPTS[0]) for folder in folders.values()]
    cases.append((GRANITE, AutoTokenizer.from_pretrained(GRANITE).encode("The capital of Peru")))
    (tmp_path / "program.py").write_text(PROGRAM)
    meeting = "--master-addr=127.0.0.1", f"--master-port={Endpoints.unused().http}"
    run(
        "torchrun",
        "--nproc-per-node=2",
        *meeting,
        tmp_path / "program.py",
        json.dumps(cases),
        tmp_path / "rank",
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    check_results(tmp_path, cases)


@contextlib.contextmanager
def two_hosts():
    """Network namespaces joined by one cable, and by nothing else."""
    hosts = [f"moe{uuid.uuid4().hex[:6]}" for _ in range(2)]
    with contextlib.ExitStack() as made:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            made.callback(subprocess.run, ["ip", "netns", "delete", host])
        steps = [f"link add cable netns {hosts[0]} type veth peer name cable netns {hosts[1]}"]
        for number, host in enumerate(hosts, 1):
            steps += [
                f"-n {host} {step}"
                for step in (
                    f"addr add 192.0.2.{number}/30 dev cable",
                    "link set cable up",
                    "link set lo up",
                )
            ]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield hosts


def test_across_two_hosts(folders, tmp_path):
    cases = [(str(folders["mixtral"]), PROMPTS[0])]
    common = {
        "MASTER_ADDR": "192.0.2.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "cable",
    }

    def rank(index):
        command = [
            "ip",
            "netns",
            "exec",
            hosts[index],
            sys.executable,
            "-c",
            PROGRAM,
            json.dumps(cases),
            tmp_path / "rank",
        ]
        subprocess.run(
            command, env=os.environ | common | {"RANK": str(index)}, check=True, timeout=200
        )

    with two_hosts() as hosts, ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, (0, 1)))
    check_results(tmp_path, cases)


@pytest.mark.parametrize("family", ["mixtral", "bloom"])
def test_through_triton_until_a_rank_dies(folders, family):
    reference, options = load_reference(folders[family]), {"temperature": 0, "ignore_eos": True}
    with (
        serve(family, "--model", folders[family], "--tensor-parallel-size", 2) as served,
        Client(served.url) as client,
    ):
        with ThreadPoolExecutor(3) as pool:
            answers = pool.map(
                lambda p: client.generate(p, max_tokens=8, **options).token_ids, PROMPTS * 2
            )
            assert list(answers) == [greedy(reference, prompt) for prompt in PROMPTS * 2]
        stream = client.stream(PROMPTS[0], max_tokens=480, **options)
        next(stream)
        (follower,) = served.engine_process().children()
        follower.kill()
        with pytest.raises(ClientError, match="unavailable"):
            list(stream)
        assert wait_for(served.process.poll) == 1


def test_two_ranks_stop_cleanly(folders):
    with serve("llama", "--model", folders["llama"], "--tensor-parallel-size", 2) as served:
        ids = served.unary([PROMPTS[1]], 3).as_numpy("output_ids")
        assert ids[0, -3:].tolist() == greedy(load_reference(folders["llama"]), PROMPTS[1], 3)
        served.process.terminate()
        assert served.process.wait(15) == 0
        assert "error" not in served.log


def test_what_cannot_work_is_refused(checkpoint):
    with pytest.raises(MoEError, match="6 key-value heads; these would: 1, 2, 3, 6"):
        plan_cuts(
            tiny_model("llama", hidden_size=48, num_attention_heads=6, num_key_value_heads=6), {}, 4
        )
    with pytest.raises(MoEError, match="torchrun --nproc-per-node 2"):
        MoE(checkpoint, {"tensor_parallel_size": 2})
