"""What a chat in the terminal remembers, and its file."""

import difflib
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_client.batch.recipe import SAMPLING
from moe_client.errors import ClientError, writing
from moe_client.structure import read_json

_VERSION_KEY, _VERSION = "moe_chat", 1
_NEED_MORE_THAN_TEXT = "n", "logprobs", "prompt_logprobs"
PARAMETERS = [*(x for x in SAMPLING if x not in _NEED_MORE_THAN_TEXT), "reasoning_effort"]


@dataclass
class Conversation:
    system: str | None
    parameters: dict[str, Any]
    turns: list[dict[str, Any]] = field(default_factory=list)

    @property
    def messages(self) -> list[dict[str, Any]]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, *self.turns]

    def set(self, name: str, value: str) -> None:
        """An empty value unsets it."""
        if name == "system":
            self.system = value or None
        elif name not in PARAMETERS:
            near = difflib.get_close_matches(name, ["system", *PARAMETERS], n=1)
            raise ClientError(f"{name!r} cannot be set" + "".join(f"; try {x}" for x in near))
        elif not value:
            self.parameters.pop(name, None)
            self.parameters.setdefault("max_tokens", None)  # the server's default is 16
        else:
            try:
                self.parameters[name] = json.loads(value)
            except ValueError:
                self.parameters[name] = value

    def save(self, path: Path) -> None:
        """Only an earlier chat is replaced. The file is its owner's alone."""
        target = path.expanduser().resolve()
        if target.exists() and not _is_a_chat(target):
            raise ClientError(f"{path} is in the way, and is not a saved chat; choose another name")
        saved = {_VERSION_KEY: _VERSION, "parameters": self.parameters, "messages": self.messages}
        data = json.dumps(saved, ensure_ascii=False, indent=2).encode(errors="backslashreplace")
        with (
            writing(path),
            tempfile.TemporaryDirectory(prefix=".moe-chat-", dir=target.parent) as aside,
        ):
            (new := Path(aside, "chat")).touch(0o600)
            new.write_bytes(data + b"\n")
            os.replace(new, target)

    def load(self, path: Path) -> None:
        """A saved chat, or OpenAI's `messages`."""
        found = read_json(path)
        saved = found if isinstance(found, dict) else {"messages": found}
        if (version := saved.get(_VERSION_KEY, _VERSION)) != _VERSION:
            raise ClientError(f"{path} has version {version}; upgrade moe-client to load it")
        messages, parameters = saved.get("messages"), saved.get("parameters", self.parameters)
        are_messages = isinstance(messages, list) and all(
            isinstance(each, dict) and "role" in each for each in messages
        )
        if not (are_messages and isinstance(parameters, dict)):
            raise ClientError(f"{path} is neither a saved chat nor a list of messages")
        if unknown := parameters.keys() - set(PARAMETERS):
            raise ClientError(f"{path} has the parameter {min(unknown)!r}, which cannot be set")
        self.parameters = {"max_tokens": None} | parameters
        match messages:
            case [{"role": "system", "content": str(system)}, *turns]:
                self.system, self.turns = system, turns
            case list():
                self.system, self.turns = None, messages


def _is_a_chat(path: Path) -> bool:
    try:
        return path.is_file() and read_json(path)[_VERSION_KEY] == _VERSION
    except (ClientError, KeyError, TypeError):
        return False
