"""The names of GGUF files, and of their types."""

import importlib
import sys
from unittest import mock

import pytest

from matrices import random_matrix
from moe_infinity import MoEError
from moe_infinity.checkpoint.gguf.file_names import choose_gguf, shortest_tag
from moe_infinity.kernels.decode import decode
from moe_infinity.kernels.encodings import TRAITS, Encoding
from moe_perf import llama_build


@pytest.mark.parametrize(
    ("quantisation", "chosen"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("Q2_K", "m.Q2_K.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_quantisation_is_chosen_by_its_name(quantisation, chosen):
    names = [
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m.Q2_K.gguf",
        "m-Q2_K_L.gguf",
        "mmproj-Q8_0.gguf",
    ]
    names += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)]
    assert choose_gguf("org/m", names, quantisation) == chosen
    with pytest.raises(MoEError, match=r"several GGUF models.*org/m:Q4_K_M.*m-Q2_K_L"):
        choose_gguf("org/m", names)


@pytest.mark.parametrize(
    "helper", ["mtp-m", "eagle3-m", "dflash-m", "MTP/dspark-m", "m-mmproj", "m.mmproj-model"]
)
def test_drafters_and_projectors_are_passed_over(helper):
    names = "m-MTP-Q8_0.gguf", f"{helper}-Q8_0.gguf"
    assert choose_gguf("org/m", names) == choose_gguf("org/m", names, "Q8_0") == names[0]


def test_each_model_has_a_short_tag():
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "m.gguf"]
    assert [shortest_tag(name, names) for name in names] == ["Q4_K_M", "UD-Q4_K_M", "Q8_0", "m"]


@pytest.fixture
def gguf(monkeypatch):
    """llama.cpp's own, which is ahead of the released package."""
    monkeypatch.syspath_prepend(llama_build.tree() / "gguf-py")
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        yield importlib.import_module("gguf")


def test_each_type_has_llama_cpp_s_number_and_size(gguf):
    for encoding, traits in TRAITS.items():
        if traits.ggml_type is not None:
            kind = gguf.GGMLQuantizationType(traits.ggml_type)
            assert kind.name == encoding.name.removeprefix("GGML_").replace("FP8", "F8_E4M3")
            assert gguf.GGML_QUANT_SIZES[kind] == (traits.cols, traits.size)


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_the_newest_types_decode_as_in_llama_cpp(gguf, name):
    matrix, (data,) = random_matrix(Encoding[name], 4, 256)
    expected = gguf.dequantize(data.view(4, -1).numpy(), gguf.GGMLQuantizationType[name])
    assert decode(matrix, [data]).tolist() == expected.tolist()
