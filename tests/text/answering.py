"""Stand in for a model: write answers under a request's masks, and parse them."""

import torch

from chats import PARAMETERS, tokenizer_for
from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Sampler
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.frontend import Frontend
from moe_infinity.text.parsing.reply import Reply, ReplyParser
from moe_infinity.text.sandbox import unbudgeted
from moe_infinity.text.syntax.formats import Format

END = 2


def parse(format, text, *, reasons=False, schemas=None, most_calls=9):
    """The whole parse, once every way to split the text has given the same."""
    schemas = {"get_weather": PARAMETERS} if schemas is None else schemas
    replies = []
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        parser = ReplyParser(format, schemas, most_calls, reasons)
        parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
        replies.append(
            Reply(
                "".join(part.content for part in parts),
                "".join(part.reasoning for part in parts),
                [call for part in parts for call in part.tool_calls],
            )
        )
    assert replies == [replies[0]] * len(replies)
    return replies[0]


def format_of(name):
    return Format.of(tokenizer_for(name).template)


def prepare(name, chat=None, **params):
    tokenizer = tokenizer_for(name)
    frontend = Frontend(
        tokenizer,
        Limits(len(tokenizer.wrapped) + 3, 10**6, 1, 10**6 - 900, 900, True),
        [END],
        unbudgeted,
    )
    source = "a" if chat is None else {"messages": [{"role": "user", "content": "Hi"}]} | chat
    source = source if chat is None else Conversation.parse(source)
    return frontend, frontend.prepare(source, SamplingParams.parse(params))


def babble(name, seed, chat=None, **params):
    """The answer of a model that knows nothing, but likes to close what it has opened."""
    frontend, prepared = prepare(name, chat, seed=seed, **params)
    prompt, tokens = prepared.prompt, []
    logits = torch.zeros(frontend.limits.vocabulary)
    closing = [END, *frontend.tokenizer.control.values(), *frontend.tokens('"]},', 9)]
    logits[closing] = 4
    tag = format_of(name).calls.closes_text
    closer, spelled = tag and frontend.tokens(tag, 99, special=False), 0
    sampler = Sampler(prompt.params, 0, [END], prompt.constraint)
    scores = logits
    while (token := sampler.sample(scores, [0, *tokens], 1)) != END:
        tokens.append(token)
        assert len(tokens) < 9000, prompt.decode(tokens)
        if closer and len(tokens) > 50:  # chance would never spell a whole closing tag
            spelled = (spelled + 1) % len(closer) if token == closer[spelled] else 0
            scores = logits.clone()
            scores[closer[spelled]] = 12 if spelled else 5
    text = prompt.decode(tokens)
    return prepared.new_parser().feed(text, last=True) if prepared.new_parser else text


def accepts(name, text, chat):
    frontend, prepared = prepare(name, chat)
    matcher = prepared.prompt.constraint.matcher
    return matcher.consume_tokens([*frontend.tokens(text, 9999), END])


def after_reasoning(name, text):
    """As an answer has to begin after the family's prompt."""
    frontend, prepared = prepare(name, {})
    syntax = Format.of(frontend.tokenizer.template).reasoning
    is_open = syntax and frontend.spell(prepared.prompt.tokens).rstrip().endswith(syntax.opens)
    return f"Hm.{syntax.closes}{text}" if is_open else text
