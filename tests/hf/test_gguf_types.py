"""The types that llama.cpp's converter carries over from a quantised checkpoint."""

import shutil

import pytest
import torch

from gguf_sources import FAMILIES
from harness import PROMPTS, assert_close, greedy, shrink_cache
from moe_converter.repository import served_name
from moe_infinity import MoE
from moe_infinity.checkpoint.gguf.file import read_gguf
from moe_infinity.kernels.encodings import Encoding
from moe_perf import llama_build
from quantising import FORMATS, write_quantised
from tiny import load_reference, save_byte_tokenizer

IDS = torch.tensor([PROMPTS[0]])
KINDS = {
    "ModelOpt": Encoding.GGML_NVFP4,
    "ModelOpt for Gemma 4": Encoding.GGML_NVFP4,
    "FP8 per tensor": Encoding.FP8,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder for each kind, with the source dequantised in `plain`, and `model.gguf`."""
    root, jobs = tmp_path_factory.mktemp("types"), []
    for kind in KINDS:
        is_gemma = "Gemma" in kind
        sizes = {"vocab_size": 262} if is_gemma else FAMILIES["qwen3_moe"] | {"vocab_size": 272}
        quantised, _ = write_quantised(root / kind, *FORMATS[kind], **sizes)
        save_byte_tokenizer(quantised, byte_fallback=is_gemma)
        jobs.append([quantised, "--outfile", root / kind / "model.gguf", "--outtype", "auto"])
    llama_build.convert(*jobs)
    return root


@pytest.mark.parametrize("kind", KINDS)
def test_quantised_weights_keep_their_type_and_their_scales(files, kind):
    path, reference = files / kind / "model.gguf", load_reference(files / kind / "plain")
    assert read_gguf([path]).tensors["blk.1.ffn_up_exps.weight"].encoding is KINDS[kind]
    with shrink_cache(MoE(path, {"dtype": "float32"}), 2) as model:
        assert_close(model(IDS).logits, reference(IDS).logits, 0.02)  # the rest is in 16 bits


def test_a_file_is_known_by_its_first_bytes(files, tmp_path):
    named = files / "ModelOpt" / "model.gguf"
    blob = shutil.copy(named, tmp_path / "sha256-0a1b")
    with MoE(blob) as model, MoE(named) as other:
        assert greedy(model, PROMPTS[0]) == greedy(other, PROMPTS[0])
    assert served_name(str(blob)) == "sha256-0a1b"
