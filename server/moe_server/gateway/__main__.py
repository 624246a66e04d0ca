"""The gateway alone, in front of a Triton that runs elsewhere."""

from typing import Annotated

import typer

from moe_converter.options import explaining_errors
from moe_server.access import Access
from moe_server.gateway.flags import ApiKey, CheckpointDefaults, Hosts, Origins


@explaining_errors
def main(
    url: Annotated[str, typer.Option(help="Triton's gRPC address.")] = "localhost:8001",
    metrics_url: Annotated[
        str | None, typer.Option(help="Triton's metrics. Default: on port 8002 of that host.")
    ] = None,
    host: str = "127.0.0.1",
    port: int = 9000,
    api_key: ApiKey = None,
    allowed_origin: Origins = None,
    allowed_host: Hosts = None,
    checkpoint_defaults: CheckpointDefaults = True,
) -> None:
    """Serve OpenAI's and Anthropic's APIs in front of a Triton server."""
    import uvicorn

    from moe_server.gateway.app import create_app

    access = Access(api_key, allowed_origin or (), allowed_host or ())
    triton_host = url.rstrip("/").rpartition("//")[2].rpartition(":")[0]
    metrics_url = metrics_url or f"http://{triton_host}:8002/metrics"
    app = create_app(url, access, checkpoint_defaults, metrics_url)
    uvicorn.run(app, host=host, port=port, access_log=False)


typer.run(main)
