"""An argument that `MoE` accepts is honoured."""

import pytest
import torch
from transformers import GenerationConfig

from harness import PROMPTS, greedy, random_prompts
from moe_infinity import LLM, MoE, MoEError, SamplingParams

IDS = torch.tensor(PROMPTS[:1])  # 19 tokens
ENDLESS = {"eos_token_id": None}


@pytest.mark.parametrize("enabled", [True, False])
def test_enable_prefix_caching(checkpoint, enabled):
    prompt = {"prompt_token_ids": random_prompts(70)[0]}
    with LLM(checkpoint, enable_prefix_caching=enabled) as llm:
        cached = [llm.generate(prompt, use_tqdm=False)[0].num_cached_tokens for _ in range(2)]
    assert cached == [0, 64 * enabled]


def test_vllm_s_names_set_our_keys(checkpoint):
    keys = {"max_num_seqs": 3, "gpu_memory_utilization": 0.5, "dtype": "auto"}
    keys |= {"enforce_eager": True, "disable_log_stats": True}
    with LLM(checkpoint, {"dtype": "float16", "max_batch_size": 9}, **keys) as llm:
        config = llm._model.config
        assert (config.max_batch_size, config.device_memory_ratio) == (3, 0.5)
        assert llm.dtype is torch.float32


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "another"}, "model_name_or_path and model are the same"),
        ({"max_num_seqs": 2, "max_batch_size": 3}, "max_num_seqs and max_batch_size"),
        ({"gpu_memory_utilization": 0.5, "device_memory_ratio": 0.6}, "are the same"),
        ({"disable_log_stats": False}, "disable_log_stats=False is not supported"),
    ],
)
def test_keys_that_could_not_be_honoured_are_refused(checkpoint, keys, cause):
    with pytest.raises(MoEError, match=cause):
        LLM(checkpoint, **keys)


def test_max_model_len_bounds_the_prompt_and_the_answer_together(checkpoint):
    prompt = {"prompt_token_ids": PROMPTS[0]}
    with LLM(checkpoint, max_model_len=24) as llm:
        (output,) = llm.generate(prompt, SamplingParams(max_tokens=None, ignore_eos=True), False)
        assert len(output.outputs[0].token_ids) == 5
        with pytest.raises(MoEError, match="context length limit of 24"):
            llm.generate(prompt, SamplingParams(max_tokens=6))
        assert llm.generate(IDS, **ENDLESS).shape == (1, 24)
        with pytest.raises(MoEError, match="6 new tokens exceed max_model_len of 24"):
            llm.generate(IDS, max_new_tokens=6)
        with pytest.raises(MoEError, match="38 tokens exceed max_model_len of 24"):
            llm(IDS, cache=llm(IDS, use_cache=True).cache)


@pytest.fixture(scope="module")
def limited(checkpoint):
    with MoE(checkpoint, max_input_len=19, max_output_len=3) as model:
        yield model


@pytest.mark.parametrize(
    "ask",
    [
        lambda new: {"max_length": 19 + new},
        lambda new: {"generation_config": GenerationConfig(max_new_tokens=new)},
        lambda new: {"generation_config": GenerationConfig(max_length=19 + new)},
    ],
)
def test_max_output_len_binds_however_a_length_is_asked_for(limited, ask):
    assert limited.generate(IDS, **ask(2), **ENDLESS).shape == (1, 21)
    with pytest.raises(MoEError, match="4 new tokens exceed max_output_len of 3"):
        limited.generate(IDS, **ask(4))


def test_it_lowers_a_length_that_nobody_asked_for(limited):
    assert limited.generate(IDS, **ENDLESS).shape == (1, 22)


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ([IDS], {"inputs": IDS[:, :2]}, "input_ids and inputs are the same"),
        (["one"], {"prompts": "another"}, "input_ids and prompts are the same"),
        ([IDS, GenerationConfig()], {"generation_config": GenerationConfig()}, "are the same"),
        ([IDS, SamplingParams()], {}, "go with text"),
        ([IDS], {"sampling_params": SamplingParams()}, "go with text"),
        (["text"], {"max_new_tokens": 2}, "max_new_tokens goes with a tensor"),
        ([{"prompt_token_ids": [5, 6.7]}], {}, "must be integers; got 6.7"),
        ([], {"inputs_embeds": torch.zeros(1, 20, 44)}, "exceed max_input_len"),
        ([IDS], {"max_new_tokns": 2}, "max_new_tokns"),
    ],
)
def test_arguments_that_could_not_be_honoured_are_refused(limited, reference, args, options, cause):
    with pytest.raises(ValueError, match=cause):
        limited.generate(*args, **options)
    assert greedy(limited, PROMPTS[1], 3) == greedy(reference, PROMPTS[1], 3)
