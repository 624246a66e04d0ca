"""A model that would reason for ever is made to answer."""

import json

import pytest
import torch
from answering import END, prepare

from chats import TEMPLATES, format_of
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Sampler
from moe_infinity.text.parsing.reply import Reply

THINKING = [x for x in TEMPLATES if format_of(x).reasoning and "R1-Distill" not in x]


def answer(name, thought, content="Dry", reopens=False, **params):
    """Of a model that writes `thought` over and over while it is reasoning."""
    frontend, prepared = prepare(name, {"reasoning_effort": "high"}, temperature=0, **params)
    prompt, format, encode = prepared.prompt, format_of(name), frontend.tokenizer.encode_markup
    opens, closes, lead = format.reasoning.opens, format.reasoning.closes, format.content.opens
    is_open = frontend.spell(prompt.tokens).rstrip().endswith(opens)
    wishes, tokens = encode(opens * (not is_open) + thought * 99), []
    sampler = Sampler(prompt.params, 0, [END], prompt.constraint)
    while tokens[-1:] != [END]:
        logits = torch.zeros(frontend.limits.vocabulary)
        logits[wishes.pop(0)] = 1
        tokens.append(sampler.sample(logits, [0, *tokens], 1))
        if (text := frontend.spell(tokens)).endswith(closes):
            wishes = encode(opens + thought * 99) if reopens else [*encode(lead + content), END]
        elif lead and text.endswith(closes + lead):
            wishes = [*encode(content), END]
    return prepared.new_parser().feed(prompt.decode(tokens), "stop")


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("budget", [0, 7])
def test_reasoning_ends_at_its_budget(name, budget):
    assert answer(name, "a", thinking_token_budget=budget) == Reply("Dry", "a" * budget)


def test_a_character_is_not_cut_in_two_and_a_message_may_follow():
    reply = answer("Qwen3.5-4B", "é", thinking_token_budget=3, reasoning_budget_message=" Enough.")
    assert reply == Reply("Dry", "éé Enough.")


def test_a_closing_tag_that_has_begun_is_finished():
    reply = answer("ByteDance-Seed-OSS", "ab</seed:think", thinking_token_budget=5)
    assert reply == Reply("Dry", "ab")


def test_a_model_that_begins_to_reason_again_is_led_into_its_answer():
    reply = answer("openai-gpt-oss-120b", "a", reopens=True, thinking_token_budget=2)
    assert reply == Reply("Dry", "aa")


def test_a_grammar_holds_as_well():
    structure = {"response_format": {"type": "json_object"}, "thinking_token_budget": 2}
    reply = answer("Qwen3.5-4B", "a", '{"a": 1}', **structure)
    assert (json.loads(reply.content), reply.reasoning) == ({"a": 1}, "aa")


def test_a_raw_prompt_that_opens_the_reasoning_has_a_budget_too():
    frontend, _ = prepare("Qwen3.5-4B")
    params = SamplingParams(thinking_token_budget=0)
    allowed = ~frontend.prepare("Hi<think>\n", params).prompt.constraint.forbidden()
    assert frontend.spell(allowed.nonzero()[0].tolist()) == "</think>"
