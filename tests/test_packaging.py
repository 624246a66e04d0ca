"""The wheel, and the container files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
import yaml

from harness import PROMPTS, ROOT, copy_of_checkout, greedy, run
from moe_infinity.config import default_stores
from serving import serve


def test_the_wheel_serves_outside_the_checkout(checkpoint, reference, tmp_path):
    source, venv = copy_of_checkout(tmp_path / "source"), tmp_path / "venv"
    quickly = os.environ | {"CFLAGS": "-O0"}
    run("python", "-m", "build", source, "--outdir", tmp_path / "dist", env=quickly)  # via an sdist
    shutil.rmtree(source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    run("pip", "--python", venv / "bin" / "python", "install", "--no-deps", wheel)
    # Dependencies come from this environment. Its .pth files, which lead to the checkout, do not.
    (next(venv.glob("lib/*/site-packages")) / "shared.pth").write_text(
        sysconfig.get_path("purelib")
    )
    with serve(
        "tiny", "--model", checkpoint, openai=True, command=venv / "bin" / "moe-serve", cwd=tmp_path
    ) as served:
        ids = served.unary([PROMPTS[1]], 3).as_numpy("output_ids")
        assert ids[0, -3:].tolist() == greedy(reference, PROMPTS[1], 3)
        (core,) = {m.path for m in served.engine_process().memory_maps() if "_core.abi3" in m.path}
        assert core.startswith(str(venv))
        for file in (ROOT / "server" / "moe_server" / "gateway" / "page").iterdir():
            path = "/" if file.suffix == ".html" else f"/page/{file.name}"
            assert served.endpoints.get(served.openai_port, path) == file.read_text()
        assert "/v1/messages" in served.endpoints.get(served.openai_port, "/docs")


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_compose_file(profile, monkeypatch):
    has_plugin = subprocess.run("docker compose version", shell=True).returncode == 0
    compose = ["docker", "compose"] if has_plugin else ["docker-compose"]
    output = subprocess.check_output([*compose, "--profile", profile, "config"], cwd=ROOT)
    services = {
        name: service
        for name, service in yaml.safe_load(output)["services"].items()
        if profile in service.get("profiles", [profile])
    }
    assert set(services) == {f"triton-{profile}", "openai"}
    triton = services[f"triton-{profile}"]
    assert str(triton["shm_size"]) in ("1gb", str(1 << 30))
    assert ("reservations" in str(triton)) == (profile == "gpu")
    monkeypatch.setenv(
        "XDG_CACHE_HOME", re.search(r"XDG_CACHE_HOME=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    )
    mounted = set(re.findall(r"/data/[\w/-]+", str(triton["volumes"])))
    assert mounted == {"/data/hub", str(default_stores())}
    assert "offload" not in str(triton["command"])  # which would copy a GGUF file into a store
    assert all("healthcheck" in service for service in services.values())
