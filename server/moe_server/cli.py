"""`moe-serve`"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_client import Client
from moe_client.names import KEY_VARIABLE
from moe_client.terminal import new_app
from moe_converter.options import (
    MODEL_HELP,
    explaining_errors,
    log_with,
    one_model,
    with_config_flags,
)
from moe_converter.repository import convert
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError
from moe_infinity.loading.preflight import obtain
from moe_server.access import Access
from moe_server.endpoints import GATEWAY_PORT, Endpoints, free_port, listen
from moe_server.gateway.flags import ApiKey, CheckpointDefaults, Hosts, Origins
from moe_server.installation import require_triton
from moe_server.launcher import Server, stop_signal, triton_server
from moe_server.scratch import scratch_folder
from moe_server.server_log import ServerLog, usual_file

log = logging.getLogger(__name__)

app = new_app()


def _port(usual: int, *names: str, text: str = "") -> Any:
    return typer.Option(*names, help=f"{text}Default: {usual}, or another if that is taken.")


@app.command()
@explaining_errors
@with_config_flags
def main(
    config: Config,
    checkpoint: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    model: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    model_repository: Annotated[Path | None, typer.Option(help="moe-convert's output.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Chat in this terminal. Leaving stops the server.")
    ] = False,
    host: Annotated[
        str, typer.Option(help="Of Triton's ports, and of the gateway's if that is given.")
    ] = Endpoints.host,
    port: Annotated[
        int | None, _port(GATEWAY_PORT, "--port", "--openai-port", text="The gateway's. ")
    ] = None,
    gateway: Annotated[
        bool, typer.Option(help="Serve the page, and OpenAI's and Anthropic's APIs.")
    ] = True,
    http_port: Annotated[int | None, _port(Endpoints.http)] = None,
    grpc_port: Annotated[int | None, _port(Endpoints.grpc)] = None,
    metrics_port: Annotated[int | None, _port(Endpoints.metrics)] = None,
    api_key: ApiKey = None,
    allowed_origin: Origins = None,
    allowed_host: Hosts = None,
    checkpoint_defaults: CheckpointDefaults = True,
    triton_log: Annotated[
        Path | None, typer.Option(help="A file for Triton's own log, or `-` for the terminal.")
    ] = None,
    triton_arg: Annotated[
        list[str] | None, typer.Option(help="An argument for tritonserver. May be repeated.")
    ] = None,
) -> None:
    """Serve a checkpoint through Triton Inference Server, until Ctrl-C or SIGTERM."""
    model = one_model(checkpoint, model)
    if (model is None) == (model_repository is None):
        raise ConfigError("give either a MODEL or --model-repository")
    if model_repository is not None and config.given():
        raise ConfigError("a repository has its own config; give those flags to moe-convert")
    if port is not None and not gateway:
        raise ConfigError("--port is the gateway's, which --no-gateway turns off")
    access = Access(api_key, allowed_origin or (), allowed_host or ())
    require_triton()
    if gateway:
        from moe_server.gateway.app import create_app, serving  # FastAPI is slow to import
    path = usual_file() if triton_log is None else triton_log.expanduser()
    log_with(output := ServerLog(None if str(path) == "-" else path))
    given = [http_port, grpc_port, metrics_port]
    with contextlib.ExitStack() as stack:
        if gateway:
            front = Endpoints(Endpoints.host if port is None else host)
            if port is None:
                port = free_port(front.host, GATEWAY_PORT, given, stack)
            listener = stack.enter_context(listen(front.host, port))
        repository = model_repository or stack.enter_context(scratch_folder()) / "models"
        if model is not None:
            obtain(model, config, apart=True)
            convert(model, config, repository)
        usual = Endpoints.http, Endpoints.grpc, Endpoints.metrics
        ports = (x or free_port(host, u, given, stack) for x, u in zip(given, usual, strict=True))
        endpoints, stop = Endpoints(host, *ports), stop_signal()
        server = stack.enter_context(
            triton_server(repository.expanduser(), endpoints, triton_arg or (), access, output)
        )
        if not server.wait_until_ready(stop):
            server.kill()  # Triton would finish loading first, and nothing is in flight
            return
        page = None
        if gateway:
            application = create_app(server.url, access, checkpoint_defaults, endpoints.metrics_url)
            stack.enter_context(serving(listener, application))
            stack.callback(server.stop)  # first, so that the gateway's requests are answered
            page = f"http://{front.address(listener.getsockname()[1])}"
        print(_welcome(server, page, api_key), file=sys.stderr if chat else None, flush=True)
        output.is_quiet = chat
        with _chatting(server, api_key, stop) if chat else contextlib.nullcontext():
            server.watch(stop)
        log.info("Stopping")


def _welcome(server: Server, page: str | None, api_key: str | None) -> str:
    endpoints = server.endpoints
    with Client(server.url, api_key=api_key) as client:
        names = ", ".join(each.public_name for each in client.models()) or "no model yet"
    is_usual = server.url == Endpoints().address(Endpoints.grpc)
    places = {
        "in a browser": page,
        "in a terminal": "moe-client" + ("" if is_usual else f" --url {server.url}"),
        "OpenAI's API": page and f"{page}/v1",
        "Anthropic's API": page,
        "Triton's gRPC": server.url,
        "Triton's HTTP": f"http://{endpoints.address(endpoints.http)}",
        "metrics": endpoints.metrics_url,
    }
    rows = (f"  {name:17}{place}" for name, place in places.items() if place)
    return "\n".join([f"The server is ready, and serves {names}", *rows])


@contextlib.contextmanager
def _chatting(server: Server, api_key: str | None, stop: threading.Event) -> Iterator[None]:
    """Run `moe-client` on this terminal, and set `stop` when it ends. Ctrl-C is then its own."""
    signal.signal(signal.SIGINT, lambda *_: None)
    command = [sys.executable, "-P", "-m", "moe_client", f"--url={server.url}"]
    with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: api_key or ""}) as client:

        def wait() -> None:
            client.wait()
            stop.set()

        threading.Thread(target=wait, name="moe-chat", daemon=True).start()
        try:
            yield
        finally:
            status = client.poll()
            client.terminate()
    if status and status > 0:
        raise typer.Exit(status)
