"""These run in a process of their own, as the stand-in changes torch for good."""

import os
import sys
from pathlib import Path

import pytest
import torch

from moe_infinity.gpu.cache import DeviceCache
from moe_infinity.gpu.device import Gpu
from moe_infinity.gpu.split import Speeds
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.memory.budget import Budget

SHARE = 512 << 20  # of a real GPU, for each process; its context takes as much again
SPEEDS = {"copy all": Speeds(0, 1, 1), "copy none": Speeds(1, 0, 0), "split": Speeds(1, 1, 0.2)}

# The Makefile keeps the compiler here, where it does not add 70 MB to each process that has torch.
sys.path.append(str(Path(sys.prefix, "triton-language")))
if not torch.cuda.is_available():
    import interpreter

    interpreter.mend()


@pytest.fixture
def fake(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the stand-in cannot share a process with CUDA")
    import stand_in

    device = stand_in.StandIn()
    monkeypatch.setattr("moe_infinity.loading.load.wants_gpu", lambda _: True)
    monkeypatch.setattr("moe_infinity.loading.load.Gpu", lambda _: device)
    yield device
    assert (device.faults, device.registered) == ([], None)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, caplog):
    if request.param == "stand-in":
        yield request.getfixturevalue("fake").device
    else:
        yield torch.device("cuda", 0)
    assert not any("running on the CPU" in x.message for x in caplog.get_records("call"))


@pytest.fixture
def cramp(monkeypatch):
    """Sets the slots of the device and of the host, and what the speeds are measured as."""

    def cramp(device_slots=3, host_slots=2, speeds="split"):
        monkeypatch.setattr(DeviceCache, "slots_in", lambda x, _: min(device_slots, len(x.layouts)))
        monkeypatch.setattr(Budget, "_resize", lambda budget: budget._cache.resize(host_slots))
        monkeypatch.setattr(TieredPager, "_measure", lambda *_: SPEEDS[speeds])

    return cramp


@pytest.fixture(autouse=True)
def _a_share_of_the_gpu(monkeypatch):
    monkeypatch.setattr(Gpu, "free_bytes", lambda _: SHARE)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    if torch.cuda.is_available():
        return max(1, min(os.cpu_count(), torch.cuda.mem_get_info()[0] // (3 * SHARE)))
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
