"""Stand in for a model: write answers under a request's masks, and parse them."""

import functools
import json

import torch

from chats import PARAMETERS, format_of, tokenizer_for
from moe_infinity.engine.limits import Limits
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.sampling import Sampler
from moe_infinity.text.conversation import INVALID_JSON, Conversation
from moe_infinity.text.frontend import Frontend
from moe_infinity.text.parsing.reply import Reply, ReplyParser
from moe_infinity.text.parsing.splitter import FormatSplitter
from moe_infinity.text.parsing.tools import Tools
from moe_infinity.text.sandbox import unbudgeted
from moe_infinity.text.syntax.markup import fill

END = 2


def joined(parts):
    """The whole reply, once each call's deltas have added up to it."""
    calls, streamed = [call for part in parts for call in part.tool_calls], {}
    for delta in (delta for part in parts for delta in part.deltas):
        assert (delta.name is None) == (delta.index in streamed)
        streamed.setdefault(delta.index, [delta.name, ""])[1] += delta.arguments
    for at, call in enumerate(calls):
        name, text = streamed[at]
        arguments = {INVALID_JSON: text} if INVALID_JSON in call.arguments else json.loads(text)
        assert (name, arguments) == (call.name, call.arguments)
    texts = ("".join(getattr(part, name) for part in parts) for name in ("content", "reasoning"))
    return Reply(*texts, calls)


def parse(format, text, *, reasons=False, schemas=None, most_calls=9, ending="stop", cuts=None):
    """The whole parse, once the text in letters, and cut at each of `cuts`, gives the same."""
    tools = Tools({"get_weather": PARAMETERS} if schemas is None else schemas, {"barred"})
    halves = ([text[:at], text[at:]] for at in (range(len(text)) if cuts is None else cuts))
    replies = []
    for *pieces, last in [[text], [*text, ""], *halves]:
        parser = ReplyParser(FormatSplitter(format, tools, reasons), most_calls, reasons)
        replies.append(joined([*map(parser.feed, pieces), parser.feed(last, ending)]))
        assert replies[-1] == replies[0], pieces
    return replies[0]


def frontend_of(tokenizer):
    limits = Limits(len(tokenizer.wrapped) + 3, 10**6, 1, 10**6 - 900, 900, True)
    return Frontend(tokenizer, limits, [END], unbudgeted)


@functools.cache
def frontend_for(name):
    return frontend_of(tokenizer_for(name))


def prepare(name, chat=None, **params):
    frontend = frontend_for(name)
    source = "a" if chat is None else {"messages": [{"role": "user", "content": "Hi"}]} | chat
    source = source if chat is None else Conversation.parse(source)
    return frontend, frontend.prepare(source, SamplingParams.parse(params))


def babble(name, seed, chat=None, **params):
    """The answer of a model that knows nothing, but likes to close what it has opened."""
    frontend, prepared = prepare(name, chat, seed=seed, **params)
    prompt, tokens = prepared.prompt, []
    logits = torch.zeros(frontend.limits.vocabulary)
    closing = [END, *frontend.tokenizer.control.values(), *frontend.tokens('"]},\n', 9)]
    logits[closing] = 4
    format, spelled = format_of(name), 0
    tags = [fill(format.calls.closes_text, key=""), format.reasoning and format.reasoning.closes]
    closers = [frontend.tokens(tag, 99, special=False) for tag in tags if tag]
    closers = [closer for closer in closers if closer[0] not in frontend.tokenizer.added]
    sampler = Sampler(prompt.params, 0, [END], prompt.constraint)
    scores = logits
    while (token := sampler.sample(scores, [0, *tokens], 1)) != END:
        tokens.append(token)
        assert len(tokens) < 9000, prompt.decode(tokens)
        if closers and len(tokens) > 50:  # chance would never spell a whole closing tag
            closer = closers[len(tokens) // 100 % len(closers)]
            goes_on = spelled < len(closer) and token == closer[spelled]
            spelled = (spelled + 1) % len(closer) if goes_on else 0
            scores = logits.clone()
            scores[closer[spelled]] = 12 if spelled else 5
    text = prompt.decode(tokens)
    return prepared.new_parser().feed(text, "stop") if prepared.new_parser else text


def accepts(name, text, chat):
    frontend, prepared = prepare(name, chat)
    matcher = prepared.prompt.constraint.fork().matcher
    return matcher.consume_tokens([*frontend.tokens(text, 9999), END])


def after_reasoning(name, text, **chat):
    """As an answer has to begin after the family's prompt."""
    frontend, prepared = prepare(name, chat)
    syntax = format_of(name).reasoning
    is_open = syntax and frontend.spell(prepared.prompt.tokens).rstrip().endswith(syntax.opens)
    return f"Hm.{syntax.closes}{text}" if is_open else text
