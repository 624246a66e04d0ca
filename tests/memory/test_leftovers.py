"""Nothing depends on what memory held before."""

import contextlib
import ctypes

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import PROMPTS, Job, engine_for
from moe_perf import shapes
from tiny import save_tiny, tiny_config

M_PERTURB = -6


@contextlib.contextmanager
def poisoned():
    """New tensors, and whatever the C core allocates, start as NaNs."""
    mallopt = ctypes.CDLL(None).mallopt
    torch.use_deterministic_algorithms(True)
    mallopt(M_PERTURB, 0x100)
    try:
        yield
    finally:
        mallopt(M_PERTURB, 0)
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", sorted({x["model_type"] for x in shapes.SHAPES.values()}))
def test_a_random_model_has_all_its_values(family, monkeypatch):
    monkeypatch.setattr(shapes, "_POOL", 1 << 16)
    config = tiny_config(family)
    with poisoned():
        model, _ = shapes.random_model(**config.to_dict())
    assert all(x.isfinite().all() for x in (*model.parameters(), *model.buffers()))
    built = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, buffer in built.named_buffers():
        assert name in built.state_dict() or model.get_buffer(name).equal(buffer), name


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "deepseek_v3", "nemotron_h"])
def test_loading_and_answering_read_only_what_they_wrote(family, tmp_path):
    def logprobs(store):
        with engine_for(folder, slots=3, quantize="int4", offload_path=tmp_path / store) as engine:
            with engine.model.lock:
                job = Job(engine, *PROMPTS, logprobs=0)
            return [x.cumulative_logprob for x in job.wait()], engine.stats()["blocks"]

    folder = save_tiny(tmp_path / "model", family, torch.bfloat16, wide=True)
    with poisoned():
        found = logprobs("poisoned")
    assert found == logprobs("clean")
