"""gRPC clients for a moe-serve server, sync and asyncio. They need no torch and no tokenizer."""

from importlib import import_module
from typing import TYPE_CHECKING

from moe_client.errors import ClientError
from moe_client.results import Completion

if TYPE_CHECKING:
    from moe_client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "ClientError", "Completion"]


def __getattr__(name: str) -> object:
    # The engine's process needs the errors' names but not gRPC, whose memory could hold experts.
    if name in __all__:
        return getattr(import_module("moe_client.clients"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
