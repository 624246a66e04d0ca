"""`moe-serve`"""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from moe_client import Client
from moe_client.terminal import new_app
from moe_converter.options import MODEL_HELP, explaining_errors, one_model, with_config_flags
from moe_converter.repository import convert
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError
from moe_infinity.loading.preflight import obtain
from moe_server.access import Access
from moe_server.gateway.flags import ApiKey, CheckpointDefaults, Hosts, Origins
from moe_server.launcher import Endpoints, listen, stop_signal, triton_server
from moe_server.scratch import scratch_folder

app = new_app()


@app.command()
@explaining_errors
@with_config_flags
def main(
    config: Config,
    checkpoint: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    model: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    model_repository: Annotated[Path | None, typer.Option(help="moe-convert's output.")] = None,
    host: str = Endpoints.host,
    http_port: int = Endpoints.http,
    grpc_port: int = Endpoints.grpc,
    metrics_port: int = Endpoints.metrics,
    openai_port: Annotated[
        int | None, typer.Option(help="Also serve OpenAI's and Anthropic's APIs.")
    ] = None,
    api_key: ApiKey = None,
    allowed_origin: Origins = None,
    allowed_host: Hosts = None,
    checkpoint_defaults: CheckpointDefaults = True,
    triton_arg: Annotated[
        list[str] | None, typer.Option(help="An argument for tritonserver. May be repeated.")
    ] = None,
) -> None:
    """Serve a checkpoint through Triton Inference Server, until Ctrl-C or SIGTERM."""
    model = one_model(checkpoint, model)
    if (model is None) == (model_repository is None):
        raise ConfigError("give either --model or --model-repository")
    if model_repository is not None and config.given():
        raise ConfigError("a repository has its own config; give those flags to moe-convert")
    endpoints = Endpoints(host, http_port, grpc_port, metrics_port)
    access = Access(api_key, allowed_origin or (), allowed_host or ())
    with contextlib.ExitStack() as stack:
        front = None if openai_port is None else stack.enter_context(listen(host, openai_port))
        repository = model_repository or stack.enter_context(scratch_folder()) / "models"
        if model is not None:
            obtain(model, config, apart=True)  # shows progress
            convert(model, config, repository)
        stop = stop_signal()
        server = stack.enter_context(
            triton_server(repository.expanduser(), endpoints, triton_arg or (), access)
        )
        if not server.wait_until_ready(stop):
            server.kill()  # Triton would finish loading first, and nothing is in flight
            return
        urls = {
            "gRPC": server.url,
            "HTTP": f"http://{endpoints.address(http_port)}",
            "metrics": f"http://{endpoints.address(metrics_port)}/metrics",
        }
        if front is not None:
            from moe_server.gateway.app import create_app, serving  # FastAPI is slow to import

            gateway = create_app(server.url, access, checkpoint_defaults)
            stack.enter_context(serving(front, gateway))
            stack.callback(server.stop)  # first, so that the gateway's requests are answered
            urls["Anthropic"] = f"http://{endpoints.address(front.getsockname()[1])}"
            urls["OpenAI"] = f"{urls['Anthropic']}/v1"
        where = ", ".join(f"{kind} on {url}" for kind, url in urls.items())
        with Client(server.url, api_key=api_key) as client:
            names = ", ".join(each.public_name for each in client.models()) or "no model yet"
        print(f"The server is ready: {where}; it serves {names}", flush=True)
        server.watch(stop)
