"""The C core's cache and readers, by themselves and under the sanitizers. See simulation.c."""

import random
import subprocess

import pytest
import xxhash

from harness import CSRC, ROOT
from moe_infinity.kernels.native import core


def build(folder, sanitizers):
    sources = *CSRC.glob("cache/*.c"), *CSRC.glob("io/*.c"), ROOT / "tests/cache/simulation.c"
    flags = "-O1", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{CSRC}"
    flags += ("-DLEAST_AT_ONCE=1536",)  # so that a third of the units come by asynchronous reads
    linking = "-Wl,--wrap=pread,--wrap=pow", "-pthread", "-lm"
    subprocess.run(["gcc", *flags, *sources, *linking, "-o", folder / "simulation"], check=True)

    def simulate(*arguments):
        # ThreadSanitizer cannot map its memory under the randomisation of newer kernels.
        command = ["setarch", "-R", folder / "simulation", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return float(done.stdout)

    return simulate


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    return build(tmp_path_factory.mktemp("simulation"), "address,undefined")


def test_failed_and_reordered_loads_resizing_and_cancellation(simulate):
    assert simulate("alone", 150) > 100  # loads that failed


def test_readers_on_a_faulty_disk(simulate):
    assert simulate("threads", 8) > 100  # faults, and units that went on to the source's own load


def test_readers_race_with_nothing(tmp_path):
    assert build(tmp_path, "thread")("threads", 8) > 100


def test_eviction_hardly_grows_with_the_number_of_layers(simulate):
    assert 0 < simulate("search", 128) < 3 * simulate("search", 8)  # a scan would take 16


@pytest.mark.parametrize("size", [256, 257, 1023, 1024, 1025, 1088, 4096, 100_001])
def test_the_checksum_is_xxh3(size):
    data = random.Random(size).randbytes(size)
    assert core().moe_checksum(data, size) == xxhash.xxh3_64_intdigest(data)
