"""`moe-client`"""

import asyncio
import contextlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from moe_client.batch import run
from moe_client.batch.job import Job
from moe_client.batch.output import Output
from moe_client.batch.recipe import DEFAULTS, Recipe
from moe_client.batch.rows import Format, RowFile
from moe_client.batch.spreadsheet import Spreadsheet, is_spreadsheet
from moe_client.chat import Chat
from moe_client.clients import Client
from moe_client.conversation import Conversation
from moe_client.errors import ClientError
from moe_client.names import KEY_VARIABLE
from moe_client.structure import structure_options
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
    api_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, help="The server's, if it has one.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="Rows: text, JSON, CSV, .xlsx, an OpenAI batch, or `-`.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="A .csv, .tsv or .xlsx table, or JSON Lines. The same command resumes."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Answer only so many rows, to try them.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A JSON schema that each answer fits.")
    ] = None,
    choices: Annotated[
        str | None, typer.Option(help="Each answer is one of these: `yes,no`.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(help="Needed if several of a workbook's fit.")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column that holds the prompt.")] = None,
    template: Annotated[str | None, typer.Option(help="A prompt that names {columns}.")] = None,
    settings: Annotated[
        str | None, typer.Option(help="Columns that are not data, such as `system,temperature`.")
    ] = None,
    quotes: Annotated[
        bool | None, typer.Option(help="Whether they enclose a table's cells, or are text.")
    ] = None,
    retry_for: Annotated[
        float, typer.Option(min=0, help="Seconds that a batch waits for a server in trouble.")
    ] = 60,
    format: Annotated[Format | None, typer.Option(help="Default: by the file's name.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Default: UTF-8, or UTF-16.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="Default: until the answer ends.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: 0.")] = None,
    seed: int | None = None,
    version: Version = False,
) -> None:
    """Ask a moe-serve server one question, chat with it, or give it a file of rows."""
    tolerate_encoding()
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    options = {name: value for name, value in options.items() if value is not None}
    try:
        of_rows = {
            "output": output,
            "limit": limit,
            "sheet": sheet,
            "column": column,
            "template": template,
            "settings": settings,
            "quotes": quotes,
            "format": format,
        }
        if file is None and (given := [name for name, x in of_rows.items() if x is not None]):
            raise ClientError(f"--{given[0]} and the like go with --file")
        options |= structure_options(schema, choices)
        if column and template:
            raise ClientError("give --column or --template, not both")
        prompt = _prompt(words or [], encoding, reads_rows=str(file) == "-")
        if file is None or (prompt is not None and output is None):
            with Client(url, model, api_key=api_key) as client:
                pick_model(client.models(), model)
                chat = Chat(client, Conversation(system, DEFAULTS | options), raw)
                chat.interact() if prompt is None else chat.ask(prompt)
        if file is not None:
            names = (
                None
                if settings is None
                else tuple(filter(None, map(str.strip, settings.split(","))))
            )
            instruction = prompt if output else None
            recipe = Recipe(options, system, raw, instruction, column, template, names)
            with _rereadable(file) as (path, name):
                rows = RowFile(path, name, format, encoding, recipe.headings, quotes, sheet)
                server = run.Server(url, model, api_key, retry_for)
                _run(Job(rows, name, recipe, limit), server, path, output and output.expanduser())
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


@contextlib.contextmanager
def _rereadable(file: Path) -> Iterator[tuple[Path, str]]:
    """A path that holds the rows, and their name for messages. A pipe is copied."""
    path, is_stdin = file.expanduser(), str(file) == "-"
    if not (is_stdin or path.is_fifo()):
        yield path, str(file)
        return
    with tempfile.NamedTemporaryFile(suffix=path.suffix) as copy:
        with contextlib.nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as source:
            shutil.copyfileobj(source, copy)
        copy.flush()
        yield Path(copy.name), "standard input" if is_stdin else str(file)


def _run(job: Job, server: run.Server, source: Path, output: Path | None) -> None:
    if output is None:
        asyncio.run(run.to_terminal(job, server))
    elif output.resolve() == source.resolve():
        raise ClientError("--output is the input; choose another")
    elif is_spreadsheet(output):
        with contextlib.closing(Spreadsheet(output, job)) as table:
            asyncio.run(run.to_spreadsheet(job, server, table))
    else:
        with contextlib.closing(Output(output)) as records:
            asyncio.run(run.to_file(job, server, records))
