"""`moe-client`"""

import contextlib
import json
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from moe_client.batch import run
from moe_client.batch.output import Output
from moe_client.batch.rows import Format, RowFile
from moe_client.batch.tasks import Recipe
from moe_client.chat import Chat
from moe_client.clients import Client
from moe_client.errors import ClientError
from moe_client.terminal import Version, new_app, note, tolerate_encoding
from moe_client.wire import pick_model

app = new_app()


@app.command()
def main(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [-]", help="`-` adds standard input. With neither, a chat."
        ),
    ] = None,
    url: Annotated[str, typer.Option(help="The server's gRPC address.")] = "localhost:8001",
    model: Annotated[str | None, typer.Option(help="Needed if it has several.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="Rows: text, JSON, CSV, an OpenAI batch, or `-`.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="JSON Lines, a record a row. The same command resumes.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column that holds the prompt.")] = None,
    template: Annotated[str | None, typer.Option(help="A prompt that names {columns}.")] = None,
    format: Annotated[Format | None, typer.Option(help="Default: by the file's name.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Default: UTF-8, or UTF-16.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="Default: until the answer ends.")] = None,
    temperature: float = 0.0,
    seed: int | None = None,
    version: Version = False,
) -> None:
    """Ask a moe-serve server one question, chat with it, or give it a file of rows."""
    tolerate_encoding()
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    try:
        if file is None and (output or column or template):
            raise ClientError("--output, --column and --template go with --file")
        if column and template:
            raise ClientError("give --column or --template, not both")
        prompt = _prompt(words or [], encoding, reads_rows=str(file) == "-")
        if file is None or (prompt is not None and output is None):
            with Client(url, model) as client:
                pick_model(client.models(), model)
                chat = Chat(client, system, raw, options)
                chat.interact() if prompt is None else chat.ask(prompt)
        if file is not None:
            recipe = Recipe(options, system, raw, prompt if output else None, column, template)
            if failed := _run_file(file, output, format, encoding, recipe, url, model):
                raise ClientError(f"{failed} of the rows failed")
    except ClientError as error:
        note(f"error: {error}")
        raise typer.Exit(1) from None


def _prompt(words: list[str], encoding: str | None, reads_rows: bool) -> str | None:
    if len(words) - words.count("-") > 1 or words.count("-") + reads_rows > 1:
        raise ClientError("give one PROMPT, in quotes, and `-` once at most")
    if words and "-" not in words and not reads_rows and _is_piped():
        note("note: standard input was left unread; add `-` after the prompt to use it")
    return "\n\n".join(_piped_text(encoding) if x == "-" else x for x in words) if words else None


def _is_piped() -> bool:
    with contextlib.suppress(OSError):
        status = os.fstat(0)
        return stat.S_ISFIFO(status.st_mode) or (
            stat.S_ISREG(status.st_mode) and status.st_size > 0
        )
    return False


def _piped_text(encoding: str | None) -> str:
    data = sys.stdin.buffer.read()
    try:
        text = data.decode(encoding or json.detect_encoding(data)).replace("\r\n", "\n").strip()
    except (UnicodeError, LookupError):
        raise ClientError(f"standard input is not {encoding or 'UTF-8'}; see --encoding") from None
    if not text:
        raise ClientError("standard input is empty")
    return text


def _run_file(
    file: Path,
    output: Path | None,
    format: Format | None,
    encoding: str | None,
    recipe: Recipe,
    url: str,
    model: str | None,
) -> int:
    with contextlib.ExitStack() as stack:
        path, name = file.expanduser(), "standard input" if str(file) == "-" else str(file)
        if str(file) == "-" or path.is_fifo():  # it has to be read twice
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            source = sys.stdin.buffer if str(file) == "-" else stack.enter_context(path.open("rb"))
            shutil.copyfileobj(source, copy)
            copy.flush()
            path = Path(copy.name)
        headings = {name.lower() for name in recipe.columns} or {"id", "prompt", "messages"}
        job = run.Job(RowFile(path, name, format, encoding, headings), name, recipe, url, model)
        if output is None:
            return run.to_terminal(job)
        if output.expanduser().resolve() == path.resolve():
            raise ClientError("--output is the input; choose another")
        records = stack.enter_context(contextlib.closing(Output(output.expanduser())))
        return run.to_file(job, records)
