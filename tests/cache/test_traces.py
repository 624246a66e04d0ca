"""What is traced, and what traces are used for."""

import numpy as np
import pytest
import torch

from harness import PROMPTS, Job, engine_for, greedy, wait_for
from moe_infinity import MoE, MoEError
from moe_infinity.cache.trace import ANSWER, PROMPT, read_traces
from moe_infinity.memory.budget import Budget


def test_traces_count_each_request_and_keep_the_newest(checkpoint, reference, tmp_path):
    config = {"trace_path": tmp_path / "new" / "traces", "trace_capacity": 3}
    with MoE(checkpoint, config) as model:
        for prompt in PROMPTS:
            greedy(model, prompt)
    with engine_for(checkpoint, **config) as engine:
        Job(engine, *PROMPTS[1:]).wait()
    traces = read_traces(config["trace_path"])
    assert traces[:, PROMPT].sum(axis=(1, 2)).tolist() == [4 * 2 * n for n in (11, 5, 11)]
    assert (traces[:, ANSWER].sum(axis=2) == 2 * 7).all()
    assert np.array_equal(traces[0], traces[2])  # by `generate`, and by the engine
    logits = reference(torch.tensor([PROMPTS[2]]), output_router_logits=True).router_logits
    counts = [layer.topk(2).indices.flatten().bincount(minlength=8).tolist() for layer in logits]
    assert traces[0, PROMPT].tolist() == counts


def test_traces_warm_the_cache(checkpoint, tmp_path):
    config = {"trace_path": tmp_path, "prefetch": False}
    with MoE(checkpoint, config) as cold:
        greedy(cold, [7], 2)
    with MoE(checkpoint, config) as warm:
        wait_for(lambda: warm.stats()["bytes_filled"] == cold.stats()["bytes_read"] > 0)
        greedy(warm, [7], 2)
        assert warm.stats()["misses"] == 0


@pytest.mark.parametrize("slots", [32, 12])
def test_an_idle_cache_fills_itself(checkpoint, slots, monkeypatch):
    monkeypatch.setattr(Budget, "_resize", lambda budget: budget._cache.resize(slots))
    with MoE(checkpoint) as model:
        cache = model._model.pager.cache
        wait_for(lambda: cache.census()["cached"] == slots)
        assert cache.settle() == len(cache.memory())
        greedy(model, PROMPTS[0])
        assert (model.stats()["misses"] == 0) == (slots == 32)


def test_a_file_that_is_not_this_model_s_traces_is_named_and_kept(checkpoint, tmp_path):
    path = tmp_path / "traces.npz"
    np.savez(path, version=1, traces=np.ones((1, 2, 9, 9)))
    with pytest.raises(MoEError, match="9 layers of 9 experts"):
        MoE(checkpoint, {"trace_path": path})
    path.write_text("my notes")
    with pytest.raises(MoEError, match="not a trace file"):
        MoE(checkpoint, {"trace_path": path})
    assert path.read_text() == "my notes"
