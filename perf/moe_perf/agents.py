"""What agents and batches ask for, on the default model."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema

from moe_client import AsyncClient, Client, Completion
from moe_infinity import LLM, SamplingParams
from moe_infinity.config import Config, default_stores
from moe_perf.compare import check_names
from moe_perf.systems.served import serving
from moe_perf.workloads import DEFAULT_MODEL, prompt_texts


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_WORD = {"type": "string", "maxLength": 24}
SCHEMAS = [
    _object(topic=_WORD, difficulty={"type": "integer", "minimum": 1, "maximum": 5}),
    _object(mood={"enum": ["calm", "curious", "urgent"]}, factual={"type": "boolean"}),
    {"type": "array", "items": _WORD, "minItems": 1, "maxItems": 3},
    _object(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    _object(asked={"type": "string", "format": "date"}, note={"anyOf": [_WORD, {"type": "null"}]}),
    _object(a={"$ref": "#/$defs/x"}) | {"$defs": {"x": _object(score={"type": "number"})}},
    _object(answer={"type": "string"}),
]


def _questions(count: int) -> list[str]:
    texts = prompt_texts()
    return [f"{at + 1}. {texts[at % len(texts)]}" for at in range(count)]


def structure() -> None:
    """Sampled answers under varied schemas; then one stream's speed, with and without, in turns."""

    async def sample(url: str, count: int) -> list[Completion]:
        places = asyncio.Semaphore(64)

        async def ask(at: int, text: str) -> Completion:
            async with places:
                schema = SCHEMAS[at % len(SCHEMAS)]
                return await client.generate(
                    f"{text}\nJSON:", guided_json=schema, max_tokens=40, seed=at
                )

        async with AsyncClient(url) as client:
            return await asyncio.gather(*(ask(*each) for each in enumerate(_questions(count))))

    def speed(text: str, **options: Any) -> tuple[int, float]:
        chunks = client.stream(f"{text}\nJSON:", max_tokens=24, seed=0, **options)
        times = [time.perf_counter() for _ in chunks]
        return len(times) - 1, times[-1] - times[0]

    with serving(DEFAULT_MODEL, Config()) as server, Client(server.url) as client:
        answers = list(enumerate(asyncio.run(sample(server.url, 260))))
        ended = [
            (SCHEMAS[at % len(SCHEMAS)], x.text) for at, x in answers if x.finish_reason == "stop"
        ]
        valid = sum(jsonschema.Draft202012Validator(s).is_valid(json.loads(x)) for s, x in ended)
        pairs = [
            (speed(text, guided_json=schema), speed(text, ignore_eos=True))
            for text, schema in zip(_questions(14), SCHEMAS * 2, strict=True)
        ]
    masked, free = (sum(n for n, _ in x) / sum(s for _, s in x) for x in zip(*pairs, strict=True))
    print(f"{valid} of {len(ended)} that end are valid; {masked:.1f} tokens/s, {free:.1f} free")


def restart() -> None:
    """The first token over a preamble of 8,000 tokens, before and after a restart."""
    prompt, results = [100 + at * 7919 % 40000 for at in range(8020)], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            config = Config.parse(prefix_cache_path=folder)
            with serving(DEFAULT_MODEL, config) as server, Client(server.url) as client:
                start, chunks = (
                    time.perf_counter(),
                    client.stream(prompt, max_tokens=8, temperature=0),
                )
                first = next(chunks)
                results.append(
                    (time.perf_counter() - start, [x.token_ids for x in (first, *chunks)])
                )
    (fresh, one), (kept, other) = results
    print(f"First token in {fresh:.1f} s, and {kept:.1f} s after a restart; same: {one == other}")


def batch(count: int = 200, alone: int = 25, new: int = 16) -> None:
    """Short prompts under 1536 MiB: together, and every eighth one at a time."""
    texts, config = _questions(count), Config.parse(memory_limit="1536MiB", dtype="float32")
    some = range(0, count, count // alone)

    def report(name: str, together: Callable[[], list[str]], one: Callable[[str], str]) -> None:
        start, singly = time.perf_counter(), [one(texts[at]) for at in some]
        middle, answers = time.perf_counter(), together()
        rates = count / (time.perf_counter() - middle), len(some) / (middle - start)
        same = singly == [answers[at] for at in some]
        print(
            f"{name}: {rates[0]:.2f} prompts/s, {rates[1]:.2f} one at a time; same answers: {same}"
        )

    with tempfile.TemporaryDirectory() as folder, serving(DEFAULT_MODEL, config) as server:
        source, output = Path(folder, "in.txt"), Path(folder, "out.jsonl")
        source.write_text("\n".join(texts))
        flags = (
            f"--url={server.url}",
            f"--file={source}",
            f"--output={output}",
            f"--max-tokens={new}",
        )

        def command() -> list[str]:
            subprocess.run(
                [Path(sys.executable).with_name("moe-client"), *flags, "--raw"], check=True
            )
            records = map(json.loads, output.read_bytes().splitlines())
            return [x["text"] for x in sorted(records, key=lambda record: record["id"])]

        with Client(server.url) as client:
            report(
                "moe-client",
                command,
                lambda x: client.generate(x, max_tokens=new, temperature=0).text,
            )
    with LLM(DEFAULT_MODEL, config, offload_path=default_stores()) as llm:

        def answers(prompts: list[str]) -> list[str]:
            params = SamplingParams(max_tokens=new, temperature=0)
            return [x.outputs[0].text for x in llm.generate(prompts, params, use_tqdm=False)]

        report("LLM", lambda: answers(texts), lambda text: answers([text])[0])


def main(parts: str = "structure,restart,batch") -> None:
    """Schemas, a restart with prefixes on disk, and a batch."""
    known: dict[str, Callable[[], None]] = {x.__name__: x for x in (structure, restart, batch)}
    check_names(names := parts.split(","), known, "part")
    for name in names:
        known[name]()
