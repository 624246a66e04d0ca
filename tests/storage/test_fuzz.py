"""Damaged files give a clear error or a harmless result. None may reach C as a bad pointer."""

import contextlib
import json
import random
import re

import pytest
import torch

from moe_infinity import MoE, MoEError
from moe_infinity.cache.trace import read_traces
from moe_infinity.checkpoint.quantization import read_scheme
from moe_infinity.checkpoint.tensors import read_headers
from moe_infinity.checkpoint.weights import find_weights
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import NativeKernels
from moe_infinity.storage import store_format
from moe_infinity.storage.source import LoadUnit, layout_in_place
from quantising import write_pair

CASES = 400
NUMBERS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 63, 64, 4096, -1, -64, 2**31, 2**63, 10**30, 1.5]


def with_other_numbers(text, draw):
    """Valid JSON with the wrong numbers gets much further than random bytes do."""
    spans = [match.span() for match in re.finditer(rb"(?<=[\[,:])\d+(?=[\],}])", text)]
    for start, end in sorted(draw.sample(spans, draw.randint(1, 3)), reverse=True):
        number = draw.choice([*NUMBERS, int(text[start:end]) + draw.choice([-64, -1, 1, 64])])
        text = text[:start] + str(number).encode() + text[end:]
    return text


def with_other_bytes(data, draw):
    data = bytearray(data[: draw.choice([len(data), draw.randint(1, len(data))])])
    for _ in range(draw.randint(1, 4)):
        data[draw.randrange(len(data))] = draw.randrange(256)
    return bytes(data)


def multiply(layout):
    """On exactly the bytes that the layout claims, so that the sanitizers see any overrun."""
    buffer = torch.randint(256, (layout.size,), dtype=torch.uint8)
    for placed in layout.placed:
        weights = WeightBuffer(buffer, (placed,))
        assert (
            NativeKernels().linear(torch.ones(3, weights.inputs), weights).shape[1]
            == weights.outputs
        )


def test_store_index(packable, tmp_path):
    MoE(packable, {"offload_path": tmp_path}).close()
    (path,) = tmp_path.glob("*.store")
    index = store_format.read_index(path)
    index.records = dict(list(index.records.items())[2:6])
    text, opened = index.model_dump_json().encode(), 0
    for draw in map(random.Random, range(CASES)):
        damaged = draw.choice([with_other_numbers] * 3 + [with_other_bytes])(text, draw)
        header = 1, 1 << 20, len(damaged), store_format.checksum(damaged)
        path.write_bytes(store_format._HEADER.pack(b"MOESTORE", *header).ljust(1 << 20) + damaged)
        with contextlib.suppress(ValueError):
            records = store_format.read_index(path).records.values()
            opened += 1
            for record in records:
                multiply(record.layout)
    assert 0 < opened < CASES


@pytest.mark.parametrize(
    "kind", ["FP8 in blocks", "MXFP4", "GPTQ v2 in activation order", "AWQ", "NVFP4", "packed int4"]
)
def test_tensor_offsets(tmp_path, kind):
    folder, _ = write_pair(tmp_path, kind)
    path = folder / "model.safetensors"
    scheme = read_scheme(folder)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    stem = "layers.0.mlp.experts." + ("down_proj" if kind == "MXFP4" else "0.down_proj")
    kept = {name: entry for name, entry in json.loads(data[8:end]).items() if stem in name}
    text, opened = json.dumps(kept, separators=(",", ":")).encode(), 0
    draws = map(random.Random, range(CASES))
    for damaged in (
        text,
        *(d.choice([with_other_numbers, with_other_bytes])(text, d) for d in draws),
    ):
        with path.open("r+b") as file:
            file.write(len(damaged).to_bytes(8, "little") + damaged)
        with contextlib.suppress(MoEError):
            for weight in find_weights(read_headers([path]), scheme).values():
                multiply(layout_in_place(LoadUnit("", (weight.matrix(),))))
                opened += 1
    assert 0 < opened < CASES


def test_trace_file(checkpoint, tmp_path):
    with MoE(checkpoint, {"trace_path": tmp_path / "good"}) as model:
        model(torch.tensor([[5, 6]]))
    good, refused = read_traces(tmp_path / "good"), 0
    for draw in map(random.Random, range(CASES)):
        (tmp_path / "bad").write_bytes(with_other_bytes((tmp_path / "good").read_bytes(), draw))
        try:
            assert (read_traces(tmp_path / "bad") == good).all()
        except MoEError:
            refused += 1
    assert refused > CASES // 2
