"""Mixed traffic for a long time: `python -m moe_perf.soak [MINUTES [MODEL [LIMIT]]]`.

It fails unless every request ends as it should and the engine is left idle, within its limit.
"""

import asyncio
import contextlib
import random
import sys
import time
from collections import Counter
from typing import Any

from transformers import AutoTokenizer

from moe_client import AsyncClient, ClientError
from moe_client.errors import INVALID
from moe_infinity.config import Config
from moe_infinity.memory.units import mib
from moe_perf.systems.served import engine_memory, serving
from moe_perf.workloads import DEFAULT_MODEL, long_prompt
from moe_server.launcher import Server

USERS = 12
_MISTAKES: list[dict[str, Any]] = [{"temperature": -1}, {"max_tokens": 10**7}, {"beams": 2}]


async def _one_request(client: AsyncClient, tokenizer: Any, draw: random.Random) -> str:
    prompt = long_prompt(tokenizer, draw.choice([1, 8, 8, 30, 30, 120, 500]), draw.randrange(200))
    kind, new = draw.choice(["answered"] * 4 + ["cancelled", "invalid"]), draw.randint(2, 40)
    options = {"max_tokens": new, "temperature": draw.choice([0, 1]), "ignore_eos": True}
    options |= draw.choice(_MISTAKES) if kind == "invalid" else {}
    received = 0
    try:
        async with contextlib.aclosing(client.stream(prompt, **options)) as chunks:
            async for chunk in chunks:
                received += len(chunk.token_ids)
                if kind == "cancelled":
                    return kind
    except ClientError as error:
        return kind if kind == "invalid" and str(error).startswith(INVALID) else f"wrong: {error}"
    return kind if (kind, received) == ("answered", new) else "wrong: the number of tokens"


async def _traffic(server: Server, tokenizer: Any, seconds: float) -> Counter[str]:
    outcomes, end = Counter[str](), time.monotonic() + seconds

    async def user(seed: int) -> None:
        draw = random.Random(seed)
        while time.monotonic() < end:
            outcome = await _one_request(client, tokenizer, draw)
            outcomes[outcome] += 1

    async def watch() -> None:
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            print(f"{outcomes.total()} requests, {mib(engine_memory(server)[0])}", flush=True)

    async with AsyncClient(server.url, timeout=600) as client:
        await asyncio.gather(watch(), *map(user, range(USERS)))
    return outcomes


def main(minutes: str = "20", model: str = DEFAULT_MODEL, limit: str = "1536MiB") -> None:
    config, tokenizer = Config.parse(memory_limit=limit), AutoTokenizer.from_pretrained(model)
    with serving(model, config) as server:
        outcomes = asyncio.run(_traffic(server, tokenizer, 60 * float(minutes)))
        time.sleep(10)  # for the last step, and its metrics
        counted, held = map(server.endpoints.metric, ("moe_requests_total", "moe_kv_bytes"))
        peak = engine_memory(server)[1]
    print(
        f"{dict(outcomes)}; the server counted {counted:.0f} "
        f"and holds {held:.0f} bytes of KV; peak {mib(peak)}"
    )
    wrong = any(outcome.startswith("wrong") for outcome in outcomes)
    sys.exit(wrong or counted != outcomes.total() or held > 0 or peak > (config.memory_limit or 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
