"""A stream is never silent for long, and never holds much for a client that does not read."""

import asyncio
import json
import re

import pytest

from moe_client import ClientError, Completion
from moe_client.apis.anthropic import MessagesBody
from moe_client.apis.openai import ChatBody
from moe_client.apis.responses import ResponsesBody
from moe_client.results import PromptProgress
from moe_server.gateway import events

BODY = {"model": "a", "messages": [{"role": "user", "content": "a"}], "stream": True}
BODY["input"] = "a"


def sent(kind, chunks, send_seconds=0, interval=0):
    parts = []

    async def send(message):
        parts.append(message.get("body", b"").decode())
        await asyncio.sleep(send_seconds)

    async def run():
        stream = events.EventStream(chunks(), kind.read(BODY).writer(), interval)
        await stream.begun()
        await stream({}, asyncio.Event().wait, send)
        await asyncio.sleep(0)

    asyncio.run(run())
    return parts[1:]


@pytest.mark.parametrize(
    ("kind", "filler"),
    [
        (ChatBody, ": keep-alive"),
        (MessagesBody, "event: ping"),
        (ResponsesBody, "event: response."),
    ],
)
def test_a_long_prefill_is_not_silent_and_its_failure_is_an_event(kind, filler, monkeypatch):
    async def chunks():
        await asyncio.sleep(0.3)
        raise ClientError("unavailable: gone")
        yield

    monkeypatch.setattr(events, "MOST_SILENT_SECONDS", 0.02)
    parts = sent(kind, chunks)
    assert all(part.startswith(filler) for part in parts[:2])
    assert '"message": "unavailable: gone"' in "".join(parts)
    once = ("".join(parts).count(f"event: response.{each}") for each in ("created", "failed"))
    assert set(once) == {kind is ResponsesBody}


def test_an_interval_holds_back_neither_the_first_token_nor_the_end():
    async def chunks():
        yield Completion("", [], None, 1, prompt_progress=PromptProgress(1, 0, 0, 0, None))
        for text in "xyz":
            await asyncio.sleep(0.05)
            yield Completion(text, [1], None, 1)

    parts = sent(ChatBody, chunks, interval=3600)
    assert [re.findall(r'"content": "(\w)"', part) for part in parts] == [[], ["x"], ["y", "z"]]


def test_an_agent_gets_empty_chunks_where_others_get_comments():
    tools = [{"type": "function", "function": {"name": "a"}}]
    filler = ChatBody.read(BODY | {"tools": tools}).writer().keep_alive()
    assert json.loads(filler.removeprefix("data: "))["choices"][0]["delta"] == {}


@pytest.mark.parametrize(
    ("limit", "value"), [("MOST_UNSENT_BYTES", 5000), ("MOST_STALLED_SECONDS", 0.05)]
)
def test_a_client_that_does_not_read_is_cut_off(limit, value, monkeypatch):
    ended = []

    async def chunks():
        try:
            while True:
                await asyncio.sleep(0.001)
                yield Completion("a", [1], None, 1)
        finally:
            ended.append(True)

    monkeypatch.setattr(events, limit, value)
    parts = sent(ChatBody, chunks, send_seconds=0.3)
    assert ended
    assert ("5000 bytes behind" in parts[-1]) == (value == 5000)
