"""`moe-client`"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_client.clients import Client
from moe_client.errors import INVALID, NO_CHAT_TEMPLATE, ClientError
from moe_client.prompt_files import read_prompts
from moe_client.wire import Prompt, pick_model

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Conversation:
    """Prints answers as they come. Text is a user's turn, unless the model has no chat template."""

    def __init__(
        self, client: Client, system: str | None, raw: bool, options: dict[str, Any]
    ) -> None:
        self._client, self._raw, self._options = client, raw, options
        self._history = [] if system is None else [{"role": "system", "content": system}]

    def ask(self, prompt: Prompt, *, remember: bool = False) -> None:
        if self._raw or not isinstance(prompt, str) or not prompt:
            self._print(prompt)
            return
        messages = [*self._history, {"role": "user", "content": prompt}]
        try:
            answer = self._print(messages)
        except ClientError as error:
            if NO_CHAT_TEMPLATE not in str(error):
                raise
            self._raw = True
            self._print(prompt)
            return
        if remember:
            self._history = [*messages, {"role": "assistant", "content": answer}]

    def _print(self, prompt: Prompt) -> str:
        answer = ""
        with contextlib.closing(self._client.stream(prompt, **self._options)) as chunks:
            for chunk in chunks:
                print(chunk.text, end="", flush=True)
                answer += chunk.text
        print()
        return answer

    def interact(self) -> None:
        """Until the input ends. Ctrl-C cuts an answer short."""
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                line = input("> " if sys.stdin.isatty() else "")
                try:
                    if line.strip():
                        self.ask(line, remember=True)
                except KeyboardInterrupt:
                    print()
                except ClientError as error:
                    if not str(error).startswith(INVALID):
                        raise
                    print(f"error: {error}", file=sys.stderr)


@app.command()
def main(
    prompt: Annotated[str | None, typer.Argument(help="Without one, a chat.")] = None,
    url: Annotated[str, typer.Option(help="The server's gRPC address.")] = "localhost:8001",
    model: Annotated[str | None, typer.Option(help="Needed if it has several.")] = None,
    file: Annotated[Path | None, typer.Option(help="Prompts: text, or .jsonl.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="Default: until the answer ends.")] = None,
    temperature: float = 0.0,
    seed: int | None = None,
) -> None:
    """Stream answers from a moe-serve server."""
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    try:
        prompts = [*([] if prompt is None else [prompt]), *(read_prompts(file) if file else [])]
        with Client(url, model) as client:
            pick_model(client.models(), model)
            conversation = Conversation(client, system, raw, options)
            for each in prompts:
                conversation.ask(each)
            if not prompts:
                conversation.interact()
    except ClientError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
