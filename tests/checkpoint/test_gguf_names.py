"""The names of GGUF files, and of their types."""

import gguf
import pytest

from moe_infinity import MoEError
from moe_infinity.checkpoint.gguf.file_names import choose_gguf
from moe_infinity.kernels.encodings import TRAITS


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


def test_each_type_has_the_gguf_package_s_number_and_size():
    for encoding, traits in TRAITS.items():
        if traits.ggml_type is not None:
            kind = gguf.GGMLQuantizationType(traits.ggml_type)
            assert kind.name == encoding.name.removeprefix("GGML_")
            assert gguf.GGML_QUANT_SIZES[kind] == (traits.cols, traits.size)
