"""These run in a process of their own, as the stand-in changes torch for good."""

import os
import sys
from pathlib import Path

import pytest
import torch

# The Makefile keeps the compiler here, where it does not add 70 MB to each process that has torch.
sys.path.append(str(Path(sys.prefix, "triton-language")))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def fake(monkeypatch):
    import stand_in

    device = stand_in.StandIn()
    monkeypatch.setattr("moe_infinity.loading.load.wants_gpu", lambda _: True)
    monkeypatch.setattr("moe_infinity.loading.load.Gpu", lambda _: device)
    yield device
    assert (device.faults, device.pinned) == ([], None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
