"""One question, or a chat, with answers printed as they come."""

import contextlib
import itertools
import json
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from moe_client.clients import Client
from moe_client.conversation import Conversation
from moe_client.errors import INVALID, NO_CHAT_TEMPLATE, TOO_LONG, ClientError
from moe_client.results import Completion, join
from moe_client.structure import hint
from moe_client.terminal import duration, note
from moe_client.wire import Prompt

_QUOTES = '"""'
_COMMAND = re.compile(r"\s*/([\w?-]+)(?:\s+(.*?))?\s*", re.DOTALL)  # a path has a second slash
_HELP = f"""/set NAME VALUE  set `system`, `temperature`, `max_tokens` or the like
/set NAME        unset it
/set             show what is set
/save FILE       keep the conversation and its settings
/load FILE       go on with those
/clear           forget the conversation
/help            show this
/bye             leave, as Ctrl-D does
Put several lines between {_QUOTES} and {_QUOTES}. Ctrl-C cuts an answer short."""


class Chat:
    """Text is a user's turn, unless the model has no chat template. Only answers go to standard
    output: reasoning and notes go to standard error."""

    def __init__(self, client: Client, conversation: Conversation, raw: bool) -> None:
        self._client, self._conversation, self._raw = client, conversation, raw
        self._aside = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    def ask(self, text: str) -> None:
        conversation = self._conversation
        content = "\n\n".join(filter(None, [text, hint(conversation.parameters)]))
        question = {"role": "user", "content": content}
        while True:
            if self._raw and conversation.system is not None:
                raise ClientError(
                    f"{INVALID}--system needs a chat template, and this prompt goes without"
                )
            try:
                is_chat = text and not self._raw
                answer = self._print([*conversation.messages, question] if is_chat else text)
                break
            except ClientError as error:
                if NO_CHAT_TEMPLATE in str(error) and not self._raw:
                    self._raw = True
                elif str(error).startswith(TOO_LONG) and conversation.turns:
                    self._drop_old_turns()
                else:
                    raise
        said = {"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}
        conversation.turns += [] if self._raw else [question, said]

    def _drop_old_turns(self) -> None:
        """A quarter at a time, as each drop makes the server read all the rest again."""
        exchanges = max(1, len(self._conversation.turns) // 8)
        del self._conversation.turns[: 2 * exchanges]
        note(f"[the context is full: the oldest {2 * exchanges} turns are dropped]")

    def _print(self, prompt: Prompt) -> Completion:
        pieces, times = list[Completion](), []
        options = self._conversation.parameters | {"return_progress": self._aside.is_terminal}
        with contextlib.closing(self._client.stream(prompt, **options)) as chunks:
            is_reasoning = False
            for chunk in itertools.chain([self._first_token(chunks)], chunks):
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
            speed = (len(times) - 1) / (times[-1] - times[0])
            cached = f"{answer.cached_tokens} of {answer.prompt_tokens} prompt tokens cached"
            self._aside.print(f"[{speed:.1f} tokens/s, {cached}]", style="dim")
        return answer

    def _first_token(self, chunks: Iterator[Completion]) -> Completion:
        """Until it comes, a bar shows any prefill that is slow enough to report twice."""
        columns = "Reading the prompt", BarColumn(), MofNCompleteColumn(), "{task.description}"
        bar = Progress(*columns, console=self._aside, transient=True, auto_refresh=False)
        task = bar.add_task("")
        with contextlib.ExitStack() as shown:
            while progress := (chunk := next(chunks)).prompt_progress:
                left = progress.time_left_ms
                words = "tokens" if left is None else f"tokens, {duration(left / 1000)} left"
                bar.update(
                    task, total=progress.total, completed=progress.processed, description=words
                )
                if progress.time_ms >= 200 and not bar.live.is_started:
                    shown.enter_context(bar)
                bar.refresh()
        return chunk

    def interact(self) -> None:
        """Until the input ends."""
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` line editing and history)
            # Unwinding gives the terminal its modes back.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            note("/help lists the commands.")
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            for text, is_quoted in _entries():
                if command := None if is_quoted else _COMMAND.fullmatch(text):
                    if command[1] in ("bye", "exit", "quit"):
                        return
                    self._obey(command[1], command[2] or "")
                elif text.strip():
                    self._answer(text)

    def _answer(self, text: str) -> None:
        try:
            self.ask(text)
        except KeyboardInterrupt:
            print()
        except ClientError as error:
            if not (str(error).startswith(INVALID) or sys.stdin.isatty()):
                raise  # a person can wait for the server, or /save
            note(f"error: {error}")

    def _obey(self, command: str, rest: str) -> None:
        conversation = self._conversation
        try:
            match command, rest.removeprefix("parameter ").split(maxsplit=1):  # Ollama's word
                case "clear", _:
                    conversation.turns.clear()
                case "help" | "?", _:
                    note(_HELP)
                case "set", []:
                    for name, value in (
                        {"system": conversation.system} | conversation.parameters
                    ).items():
                        note(f"{name} {json.dumps(value, ensure_ascii=False)}")
                case "set", [name, *value]:
                    conversation.set(name, "".join(value))
                case "save", [_, *_]:
                    conversation.save(Path(rest.strip("\"'")))
                    note(f"[{len(conversation.turns)} turns are saved]")
                case "load", [_, *_]:
                    conversation.load(Path(rest.strip("\"'")))
                    note(f"[{len(conversation.turns)} turns are loaded]")
                case "save" | "load", _:
                    raise ClientError(f"/{command} needs a file's name")
                case _:
                    raise ClientError(
                        f"/{command} is not a command; /help lists them. To send it as text, "
                        f"put it between {_QUOTES} and {_QUOTES}"
                    )
        except ClientError as error:
            note(f"error: {error}")


def _entries() -> Iterator[tuple[str, bool]]:
    """Each, and whether it was quoted."""
    first, more = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    while True:
        text = input(first)
        if is_quoted := text.startswith(_QUOTES):
            text = text.removeprefix(_QUOTES)
            with contextlib.suppress(EOFError):
                while not text.rstrip().endswith(_QUOTES):
                    text += "\n" + input(more)
            text = text.rstrip().removesuffix(_QUOTES).strip("\n")
        yield text, is_quoted
