"""A checkpoint is three Triton models, and its plain name stands for them all.

The plain model loads the others itself. It can do that neither while the server starts nor while it
is unloaded, so the launcher sees to those two cases.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from moe_client.names import GRPC_KEY_HEADER, STREAM_SUFFIX, VLLM_SUFFIX
from moe_server import lifetime
from moe_server.endpoints import Endpoints

_WANTED, _GONE = ("READY", "LOADING"), ("UNLOADING", "UNAVAILABLE")


def companions_of(name: str) -> list[str]:
    """In the order in which they load."""
    return [name + STREAM_SUFFIX, name + VLLM_SUFFIX]


def with_companions(arguments: Sequence[str], repository: Path) -> list[str]:
    """Triton's arguments, with a `--load-model` for each companion of those that they name."""
    named = re.findall(r"(?:^|\0)--load-model[=\0]([^\0]+)", "\0".join(arguments))
    others = (other for name in named for other in companions_of(name) if other not in named)
    return [*arguments, *(f"--load-model={x}" for x in others if (repository / x).is_dir())]


def load_companions(name: str, repository: Path) -> None:
    """While the plain model loads, which then fails if they do.

    This goes through Triton's port: in 24.10, a refusal of the backend's own call crashes it.
    """
    if not (url := os.environ.get(lifetime.CONTROL_VARIABLE)):
        return
    import tritonclient.grpc as triton  # or every such process would hold gRPC

    headers = {GRPC_KEY_HEADER: key} if (key := os.environ[lifetime.KEY_VARIABLE]) else {}
    with triton.InferenceServerClient(url) as client:
        try:
            client.is_server_live()
        except triton.InferenceServerException:
            return  # it is starting
        for other in companions_of(name):
            if (repository / other).is_dir():
                client.load_model(other, headers)


class Companions:
    def __init__(self, endpoints: Endpoints, api_key: str | None) -> None:
        self._endpoints, self._api_key = endpoints, api_key
        self._gone: set[str] = set()

    def follow(self) -> None:
        """Unload the companions of each plain model that has gone since the last call."""
        if not (states := self._states()):
            return
        ready = {name for name, state in states.items() if state == "READY"}
        before, self._gone = self._gone, {x for x, state in states.items() if state in _GONE}
        for name in self._gone - before:
            others = [other for other in companions_of(name) if other in ready]
            self._ask("unload", others[::-1])
            if others and self._states().get(name) in _WANTED:  # it has come back meanwhile
                self._ask("load", others)

    def _states(self) -> dict[str, str | None]:
        return self._endpoints.model_states(self._api_key)

    def _ask(self, verb: str, names: list[str]) -> None:
        for name in names:
            path = f"/v2/repository/models/{quote(name)}/{verb}"
            self._endpoints.get(self._endpoints.http, path, "POST", self._api_key)
