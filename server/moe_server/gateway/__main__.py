"""The gateway alone, in front of a Triton that runs elsewhere."""

from typing import Annotated

import typer
import uvicorn

from moe_server.access import Access
from moe_server.gateway.app import create_app
from moe_server.gateway.flags import ApiKey, CheckpointDefaults, Hosts, Origins


def main(
    url: Annotated[str, typer.Option(help="Triton's gRPC address.")] = "localhost:8001",
    host: str = "127.0.0.1",
    port: int = 9000,
    api_key: ApiKey = None,
    allowed_origin: Origins = None,
    allowed_host: Hosts = None,
    checkpoint_defaults: CheckpointDefaults = True,
) -> None:
    """Serve OpenAI's and Anthropic's APIs in front of a Triton server."""
    access = Access(api_key, allowed_origin or (), allowed_host or ())
    app = create_app(url, access, checkpoint_defaults)
    uvicorn.run(app, host=host, port=port)


typer.run(main)
