"""Read prompts from a text file, one to a line, or from JSON Lines."""

import json
from pathlib import Path
from typing import Any

from moe_client.errors import ClientError
from moe_client.wire import Prompt


def read_prompts(path: Path) -> list[Prompt]:
    """Blank lines are skipped. In .jsonl, each is a string, or has `prompt` or `messages`."""
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ClientError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ClientError(f"{path} is not UTF-8 text; save it as UTF-8")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ClientError(f"{path} holds no prompts")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [line.strip() for _, line in lines]
    return [_parse(line, f"{path}, line {number}") for number, line in lines]


def _parse(line: str, where: str) -> Prompt:
    try:
        value: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ClientError(f"{where}: not JSON ({error})") from None
    match value:
        case str(prompt) | {"prompt": str(prompt)}:
            return prompt
        case {"messages": [dict(), *_] as messages}:
            return list(messages)
    raise ClientError(f"{where}: expected a string, or an object with `prompt` or `messages`")
