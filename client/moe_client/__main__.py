"""`python -m moe_client` is `moe-client`."""

from moe_client.cli import app

app()
