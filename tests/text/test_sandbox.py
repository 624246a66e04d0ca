"""A template or a grammar has a bound on time and memory, and holds up no other."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from answering import prepare

from chats import tokenizer_for
from harness import wait_for
from moe_infinity.errors import MemoryLimitError, RequestError
from moe_infinity.text import sandbox
from moe_infinity.text.conversation import Conversation
from moe_infinity.text.sandbox import unbudgeted
from moe_infinity.text.template import ChatTemplate
from moe_infinity.text.tokenizer import Tokenizer
from tiny import byte_tokenizer

ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def render(source, growing=unbudgeted, most_tokens=1000):
    reference = byte_tokenizer()
    reference.chat_template = source + ECHO
    chat = Conversation.parse([{"role": "user", "content": "Hi"}])
    return ChatTemplate(Tokenizer(reference), growing).render(chat, most_tokens)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (LOOP, "takes more than 1 s of CPU time"),
        ("{% set n = 99999 %}{{ (n ** n ** 1.0 | int) ** 999 > 0 }}", "takes more than"),
        ("{% set n = 10 ** 9 %}{{ 'a' * n }}", "takes more than 192 MiB of memory"),
        ("{% set n = 3 * 10 ** 6 %}{{ 'a' * n }}", "too long"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ namespace(a=1).__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_is_stopped_and_the_next_is_rendered(monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 1)
    with pytest.raises(RequestError, match=cause):
        render(source)
    monkeypatch.undo()
    assert render("") == "Hi"


def test_what_a_template_changes_does_not_outlast_its_chat():
    source = "{% set a = [] %}{% set _ = a.append(messages.append(messages[0])) %}{{ a | length }}"
    assert [render(source), render(source)] == ["1HiHi"] * 2


def test_thousands_of_messages_are_bounded_and_hold_up_no_other_chat(monkeypatch):
    """Gemma 4's template scans the conversation for each message."""
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 3)
    template = ChatTemplate(tokenizer_for("google-gemma-4-31B-it"))
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(template.render, Conversation.parse(turns * 5000))
        wait_for(sandbox._sharing.locked)
        assert "a" in template.render(Conversation.parse(turns))
        assert not slow.done()
        with pytest.raises(RequestError, match="takes more than 3 s"):
            slow.result()


def test_without_memory_for_a_second_worker_it_waits_its_turn():
    asked = threading.Event()

    def growing(*_):
        asked.set()
        raise MemoryLimitError("no room")

    with ThreadPoolExecutor(1) as pool:
        with sandbox._sharing:
            rendered = pool.submit(render, "", growing)
            assert asked.wait(60)
        assert rendered.result() == "Hi"


def test_memory_past_the_margin_is_reserved_first():
    sizes = []

    def growing(size, _):
        sizes.append(size)
        return contextlib.nullcontext()

    assert (render("", growing), sizes) == ("Hi", [])
    render("{% set n = 30 * 2 ** 20 %}{% set text = 'a' * n %}", growing)
    assert max(sizes) > 30 << 20


def test_an_agent_s_long_session_is_well_inside_the_bounds():
    """On the template that takes longest."""
    turns = [{"role": x, "content": "Go on. " * 100} for x in ("user", "assistant")] * 300
    prompt = ChatTemplate(tokenizer_for("google-gemma-4-31B-it")).render(Conversation.parse(turns))
    assert prompt.count("Go on.") == 60_000


def chain(length):
    steps = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{length}": {"type": "object"}}}


def nested_chain(length):
    def step(at):
        return {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}}

    steps = {f"d{at}": step(at) | {"required": ["a"]} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{length}": {"type": "null"}}}


def doubling(length):
    steps = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(length)}
    last = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{length}": last}}


def deep(levels):
    return {"type": "array", "items": deep(levels - 1)} if levels else {}


SCHEMAS = {"chain": chain(3000), "nested": nested_chain(3000), "doubling": doubling(40)}
SCHEMAS["deep"] = deep(100)


@pytest.mark.parametrize("kind", SCHEMAS)
@pytest.mark.parametrize("name", [None, "Qwen-Qwen3-0.6B", "Qwen3-Coder"])
def test_an_endless_schema_is_refused(monkeypatch, name, kind):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 2)
    tools = [{"function": {"name": "a", "parameters": SCHEMAS[kind], "strict": True}}]
    chat, params = ({"tools": tools}, {}) if name else (None, {"guided_json": SCHEMAS[kind]})
    with pytest.raises(RequestError, match=r"too deeply|too large|takes more|cannot be enforced"):
        prepare(name or "Qwen3-Coder", chat, **params)
