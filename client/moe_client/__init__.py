"""gRPC clients for a moe-serve server, sync and asyncio. They need no torch and no tokenizer."""

from moe_client.clients import AsyncClient, Client
from moe_client.wire import ClientError, Completion

__all__ = ["AsyncClient", "Client", "ClientError", "Completion"]
