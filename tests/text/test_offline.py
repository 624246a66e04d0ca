"""Text from Python, as vLLM takes it, and `MoE` in the place of a transformers model."""

import gc
import threading

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, pipeline

from harness import PROMPTS, assert_close, greedy
from moe_infinity import LLM, MoEError, SamplingParams, StructuredOutputsParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(model=str(checkpoint), memory_limit="4GiB", max_num_seqs=4, dtype="auto") as model:
        yield model


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def test_more_texts_than_the_queue_holds_come_back_in_order(llm, reference, tokenizer, capsys):
    texts = ["Hello", "é" * 20, "a"] * 30
    outputs = llm.generate(texts, GREEDY)
    assert [output.prompt for output in outputs] == texts
    expected = [greedy(reference, tokenizer.encode(text)) for text in texts[:3]]
    assert [output.outputs[0].token_ids for output in outputs] == expected * 30
    assert outputs[0].outputs[0].text == tokenizer.decode(expected[0], skip_special_tokens=True)
    assert "90/90 prompts" in capsys.readouterr().err


def test_chats_ids_logprobs_and_structure_between_tensor_calls(llm, reference, tokenizer):
    chat = [{"role": "user", "content": "Hi"}]
    params = llm.get_default_sampling_params()
    params.temperature, params.logprobs, params.prompt_logprobs = 0, 1, 0
    first, second = llm.chat([chat, chat], params, use_tqdm=False, chat_template=None)
    assert first.prompt == "[user]Hi[assistant]"
    assert greedy(llm, first.prompt_token_ids) == second.outputs[0].token_ids[:8]
    (same,) = llm.generate({"prompt_token_ids": first.prompt_token_ids}, params, use_tqdm=False)
    (choice,) = same.outputs
    total = sum(step[x].logprob for step, x in zip(choice.logprobs, choice.token_ids, strict=True))
    assert choice.cumulative_logprob == pytest.approx(total)
    assert (same.prompt_logprobs[0], len(same.prompt_logprobs)) == (None, 19)
    either = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]), n=3)
    assert {x.text for x in llm.chat(chat, either)[0].outputs} <= {"yes", "no"}


def test_a_bad_prompt_is_named_before_any_is_computed(llm):
    before = llm.stats()["hits"]
    with pytest.raises(MoEError, match="prompt 2: the prompt is empty"):
        llm.generate(["a", "b", ""], GREEDY)
    with pytest.raises(MoEError, match=r"unknown.*'temprature'"):
        SamplingParams(temprature=1)
    assert llm.stats()["hits"] == before


def test_a_model_that_is_dropped_ends_its_engine(checkpoint):
    before = threading.active_count()
    LLM(checkpoint).generate("a", GREEDY, use_tqdm=False)
    gc.collect()
    assert threading.active_count() <= before


def test_it_stands_in_for_a_transformers_model(llm, reference, tokenizer):
    options = {"max_new_tokens": 6, "do_sample": False}
    ours, theirs = (
        pipeline("text-generation", x, tokenizer=tokenizer) for x in (llm.eval(), reference)
    )
    assert ours("Hello", **options) == theirs("Hello", **options)
    assert (llm.config.model_type, llm.device) == ("mixtral", torch.device("cpu"))

    def scores(model):
        config = GenerationConfig(**options, output_scores=True, return_dict_in_generate=True)
        output = model.generate(torch.tensor([PROMPTS[0]]), config)
        return model.compute_transition_scores(output.sequences, output.scores)

    assert_close(scores(llm), scores(reference))
