"""One question, or a chat, with answers printed as they come."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from moe_client.clients import Client
from moe_client.errors import INVALID, NO_CHAT_TEMPLATE, TOO_LONG, ClientError
from moe_client.results import Completion, join
from moe_client.terminal import note
from moe_client.wire import Prompt

_QUOTES = '"""'
_HELP = f"""/clear  forget the conversation
/help   show this
/bye    leave, as Ctrl-D does
Put several lines between {_QUOTES} and {_QUOTES}. Ctrl-C cuts an answer short."""


class Chat:
    """Text is a user's turn, unless the model has no chat template. Only answers go to standard
    output: reasoning and notes go to standard error."""

    def __init__(
        self, client: Client, system: str | None, raw: bool, options: dict[str, Any]
    ) -> None:
        self._client, self._raw, self._options = client, raw, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._aside = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    def ask(self, text: str) -> None:
        question = {"role": "user", "content": text}
        while True:
            if self._raw and self._system:
                raise ClientError("--system needs a chat template, and this prompt goes without")
            try:
                is_chat = text and not self._raw
                answer = self._print([*self._system, *self._turns, question] if is_chat else text)
                break
            except ClientError as error:
                if NO_CHAT_TEMPLATE in str(error) and not self._raw:
                    self._raw = True
                elif str(error).startswith(TOO_LONG) and self._turns:
                    self._drop_old_turns()
                else:
                    raise
        said = {"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}
        self._turns += [] if self._raw else [question, said]

    def _drop_old_turns(self) -> None:
        """A quarter at a time, as each drop makes the server read all the rest again."""
        exchanges = max(1, len(self._turns) // 8)
        del self._turns[: 2 * exchanges]
        note(f"[the context is full: the oldest {2 * exchanges} turns are dropped]")

    def _print(self, prompt: Prompt) -> Completion:
        pieces, times = list[Completion](), []
        with contextlib.closing(self._client.stream(prompt, **self._options)) as chunks:
            is_reasoning = False
            for chunk in chunks:
                if chunk.reasoning:
                    self._aside.print(chunk.reasoning, end="", style="dim")
                if is_reasoning and chunk.text:
                    note("\n")
                is_reasoning = bool(is_reasoning or chunk.reasoning) and not chunk.text
                print(chunk.text, end="", flush=True)
                pieces.append(chunk)
                times.append(time.monotonic())
        print(flush=True)
        (answer,) = join(pieces)
        if answer.finish_reason == "length":
            note(f"[cut off after {len(answer.token_ids)} tokens]")
        if sys.stdout.isatty() and times[-1] > times[0]:
            self._aside.print(
                f"[{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s]", style="dim"
            )
        return answer

    def interact(self) -> None:
        """Until the input ends."""
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` line editing and history)
            note("/help lists the commands.")
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            for text in _entries():
                if text.strip() == "/bye":
                    return
                self._obey(text)

    def _obey(self, text: str) -> None:
        try:
            if text.strip() == "/clear":
                self._turns.clear()
            elif text.strip() in ("/help", "/?"):
                note(_HELP)
            elif text.strip():
                self.ask(text)
        except KeyboardInterrupt:
            print()
        except ClientError as error:
            if not str(error).startswith(INVALID):
                raise
            note(f"error: {error}")


def _entries() -> Iterator[str]:
    first, more = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    while True:
        text = input(first)
        if text.startswith(_QUOTES):
            text = text.removeprefix(_QUOTES)
            with contextlib.suppress(EOFError):
                while not text.rstrip().endswith(_QUOTES):
                    text += "\n" + input(more)
            text = text.rstrip().removesuffix(_QUOTES).strip("\n")
        yield text
