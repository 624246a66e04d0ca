"""A server's ports: choosing them, and asking them."""

import contextlib
import errno
import http.client
import json
import re
import socket
from collections.abc import Collection
from dataclasses import dataclass

from moe_client.names import HTTP_KEY_HEADER
from moe_infinity.errors import ConfigError

GATEWAY_PORT = 9000
_STEP, _TRIES = 10, 50


@dataclass(frozen=True)
class Endpoints:
    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002

    @classmethod
    def unused(cls) -> "Endpoints":
        """Free ports on loopback."""
        with contextlib.ExitStack() as held:
            sockets = [held.enter_context(socket.create_server((cls.host, 0))) for _ in range(3)]
            return cls(cls.host, *(each.getsockname()[1] for each in sockets))

    def address(self, port: int) -> str:
        """How a client on this machine reaches a port."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @property
    def metrics_url(self) -> str:
        return f"http://{self.address(self.metrics)}/metrics"

    def get(self, port: int, path: str, method: str = "GET", key: str | None = None) -> str | None:
        """The body of a page, or None unless it is served."""
        connection = http.client.HTTPConnection(self.address(port), timeout=5)
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(connection),
        ):
            connection.request(method, path, headers={HTTP_KEY_HEADER: key} if key else {})
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else None
        return None

    def model_states(self, key: str | None) -> dict[str, str | None]:
        index = json.loads(self.get(self.http, "/v2/repository/index", "POST", key) or "[]")
        return {model["name"]: model.get("state") for model in index}

    def ready_models(self, key: str | None) -> list[str]:
        return [name for name, state in self.model_states(key).items() if state == "READY"]

    def metric(self, name: str) -> float:
        """A metric's value, summed over its labels."""
        page = self.get(self.metrics, "/metrics") or ""
        return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", page, re.MULTILINE)))


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def listen(host: str, port: int) -> socket.socket:
    try:
        return _listener(host, port)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None


def free_port(
    host: str, usual: int, avoided: Collection[int | None], held: contextlib.ExitStack
) -> int:
    """The usual port or, if that is taken, one a few tens above it.

    Triton listens only once it has loaded. So that another moe-serve does not choose the same port
    meanwhile, a socket is `held` under its number, in Linux's abstract namespace.
    """
    for port in range(usual, usual + _STEP * _TRIES, _STEP):
        if port in avoided:
            continue
        try:
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0moe-serve-{port}")
            _listener(host, port).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
        return port  # any other error is for `listen` to explain
    raise ConfigError(f"port {usual} is taken, and so is every tenth one after it; name another")
