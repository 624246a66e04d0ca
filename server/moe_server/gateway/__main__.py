"""The gateway alone, in front of a Triton that runs elsewhere."""

from typing import Annotated

import typer
import uvicorn

from moe_server.gateway.app import create_app


def main(
    url: Annotated[str, typer.Option(help="Triton's gRPC address.")] = "localhost:8001",
    host: str = "127.0.0.1",
    port: int = 9000,
    api_key: Annotated[str | None, typer.Option(envvar="MOE_API_KEY")] = None,
) -> None:
    """Serve OpenAI's API in front of a Triton server."""
    uvicorn.run(create_app(url, api_key), host=host, port=port)


typer.run(main)
