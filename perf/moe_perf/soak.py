"""Mixed traffic for a long time.

There are plain requests, tools, schemas, batch files, readers that stall, and mistakes. Each user
pauses for up to `pause` seconds between requests. It fails unless every request ends as it should,
and the engine is left idle and has stayed within its limit.
"""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from moe_client import AsyncClient, ClientError
from moe_client.errors import INVALID
from moe_infinity.config import Config
from moe_infinity.memory.units import mib
from moe_perf.systems.served import engine_memory, serving
from moe_perf.workloads import DEFAULT_MODEL, prompt_texts
from moe_server.access import Access
from moe_server.endpoints import listen
from moe_server.launcher import Server

USERS = 12
_MISTAKES: list[dict[str, Any]] = [{"temperature": -1}, {"max_tokens": 10**7}, {"beams": 2}]
_KINDS = ["answered"] * 24 + ["cancelled", "invalid", "tool", "schema"] * 6 + ["batch", "stalled"]
_SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
}


class _User:
    """Each method makes one kind of request, and returns whether it ended as it should."""

    def __init__(self, client: AsyncClient, url: str, port: int, seed: int) -> None:
        self._client, self._url, self._port, self.draw = client, url, port, random.Random(seed)

    def _chat(self) -> list[dict[str, str]]:
        texts = self.draw.sample(prompt_texts(), self.draw.choice([1, 1, 1, 3, 12]))
        return [{"role": "user", "content": " ".join(texts)}]

    async def answered(self) -> bool:
        new, temperature = self.draw.randint(2, 40), self.draw.choice([0, 1])
        chunks = self._client.stream(
            self._chat(), max_tokens=new, temperature=temperature, ignore_eos=True
        )
        return sum([len(chunk.token_ids) async for chunk in chunks]) == new

    async def cancelled(self) -> bool:
        chunks = self._client.stream(self._chat(), max_tokens=200, ignore_eos=True)
        async with contextlib.aclosing(chunks):
            return bool((await anext(chunks)).token_ids)

    async def invalid(self) -> bool:
        try:
            await self._client.generate(self._chat(), **self.draw.choice(_MISTAKES))
        except ClientError as error:
            return str(error).startswith(INVALID)
        return False

    async def tool(self) -> bool:
        tool = {"function": {"name": f"pick_{self.draw.randrange(99)}", "parameters": _SCHEMA}}
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
        answer = await self._client.generate(self._chat(), tools=[tool], **options)
        return [call.arguments for call in answer.tool_calls] in ([{"n": 1}], [{"n": 2}])

    async def schema(self) -> bool:
        answer = await self._client.generate(self._chat(), guided_json=_SCHEMA, max_tokens=99)
        return json.loads(answer.text) in ({"n": 1}, {"n": 2})

    async def batch(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.txt"), Path(folder, "out.jsonl")
            source.write_text("\n".join(self.draw.sample(prompt_texts(), 20)))
            flags = f"--url={self._url}", f"--file={source}", f"--output={output}", "--max-tokens=4"
            command = Path(sys.executable).with_name("moe-client")
            process = await asyncio.create_subprocess_exec(
                command, *flags, stderr=asyncio.subprocess.DEVNULL
            )
            return await process.wait() == 0 and len(output.read_bytes().splitlines()) == 20

    async def stalled(self) -> bool:
        (model,) = await self._client.models()
        asked = {"model": model.name, "prompt": "a", "n": 8, "max_tokens": 100, "logprobs": 20}
        body = json.dumps(asked | {"stream": True, "ignore_eos": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost"
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            status = await reader.readline()
            await asyncio.sleep(20)
        return b" 200 " in status


async def _traffic(server: Server, port: int, seconds: float, pause: float) -> Counter[str]:
    outcomes, end = Counter[str](), time.monotonic() + seconds

    async def visit(user: _User) -> None:
        while time.monotonic() < end:
            kind = user.draw.choice(_KINDS)
            try:
                outcomes[kind if await getattr(user, kind)() else f"wrong: {kind}"] += 1
            except ClientError as error:
                outcomes[f"wrong: {error}"] += 1
            await asyncio.sleep(pause * user.draw.random())

    async def watch() -> None:
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            others = (x.memory_info().rss for x in (server.process, psutil.Process()))
            sizes = "engine {}, Triton {}, gateway {}".format(
                *map(mib, (engine_memory(server)[0], *others))
            )
            print(f"{outcomes.total()} requests; {sizes}", flush=True)

    async with AsyncClient(server.url, timeout=600) as client:
        users = (_User(client, server.url, port, seed) for seed in range(USERS))
        await asyncio.gather(watch(), *map(visit, users))
    return outcomes


def main(
    minutes: float = 30, model: str = DEFAULT_MODEL, limit: str = "1536MiB", pause: float = 0
) -> None:
    """Mixed traffic, which fails unless every request ends as it should, within the limit."""
    from moe_server.gateway import app  # other benchmarks do without the `server` extra

    config = Config.parse(memory_limit=limit)
    with (
        serving(model, config) as server,
        listen("127.0.0.1", 0) as front,
        app.serving(front, app.create_app(server.url, Access())),
    ):
        port = front.getsockname()[1]
        outcomes = asyncio.run(_traffic(server, port, 60 * minutes, pause))
        time.sleep(10)  # for the last step, and its metrics
        names = "moe_kv_bytes", "moe_request_bytes", "moe_batch_size", "moe_queue_depth"
        held, peak = sum(map(server.endpoints.metric, names)), engine_memory(server)[1]
    print(f"{dict(outcomes)}; {'something is still held' if held else 'idle'}; peak {mib(peak)}")
    wrong = any(outcome.startswith("wrong") for outcome in outcomes)
    sys.exit(wrong or held > 0 or peak > (config.memory_limit or 0))
