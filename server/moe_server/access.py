"""Who may call the server: those with its key, and no web page that was not named."""

import contextlib
import ipaddress
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from moe_client.names import HTTP_KEY_HEADER
from moe_infinity.errors import ConfigError

_LOCAL_NAMES = "localhost", "host.docker.internal"  # no public DNS answers for these


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        key = self.api_key or ""
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise ConfigError("the API key must be printable ASCII, with no space at either end")

    @property
    def allowed_origins(self) -> list[str]:
        return [origin.rstrip("/").lower() for origin in self.origins]

    def has_key(self, headers: Mapping[str, str]) -> bool:
        expected = {"authorization": f"Bearer {self.api_key}", HTTP_KEY_HEADER: self.api_key}
        return not self.api_key or any(
            secrets.compare_digest(headers.get(name, "").encode(), str(value).encode())
            for name, value in expected.items()
        )

    def refusal(self, address: str, headers: Mapping[str, str]) -> str | None:
        """Why a request to this machine's `address` may be a stranger's page at work, if it may.

        Any page can POST to loopback, and then its Origin is foreign. It can also point its own
        name at loopback and read the answers (DNS rebinding), and then the Host is.
        """
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if host and (is_loopback(address) or self.hosts) and not self._answers_to(_name_in(host)):
            return f"the host {host!r:.100} is not allowed; name it with --allowed-host"
        allowed = {"", f"http://{host}", f"https://{host}", *self.allowed_origins}
        if origin not in allowed and "*" not in allowed:
            return f"the origin {origin!r:.100} is not allowed; name it with --allowed-origin"
        return None

    def _answers_to(self, name: str) -> bool:
        named = {*_LOCAL_NAMES, *map(_name_in, self.hosts)}
        return is_loopback(name) or name in named or "*" in named or name.endswith(".localhost")


def is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        found = ipaddress.ip_address(address)
        return (getattr(found, "ipv4_mapped", None) or found).is_loopback
    return False


def _name_in(host: str) -> str:
    """Without its port."""
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{host}").hostname or host
    return host
