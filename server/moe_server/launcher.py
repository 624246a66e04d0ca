"""Start tritonserver, watch it, and leave nothing of it behind."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from moe_client.names import HTTP_KEY_HEADER
from moe_infinity.errors import ConfigError, MoEError
from moe_server import lifetime
from moe_server.access import Access, is_loopback
from moe_server.companions import Companions, with_companions
from moe_server.endpoints import Endpoints, listen
from moe_server.health import Watchdog
from moe_server.installation import Installation, find_triton
from moe_server.scratch import regions_of, scratch_folder
from moe_server.server_log import ServerLog

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 20  # for Triton to stop; after a few more it is killed
_DEAD_POLLS = 10  # a backend that was told to exit is reaped well within so many
# Runs its arguments, and kills their process group when its input closes, which our death does.
# Triton's backends can hang if it dies while they start, before any code of ours runs in them.
_WITH_WATCHDOG = 'exec 3<&0 </dev/null; ( (read -r _ <&3; kill -KILL 0) & ); exec "$@" 3<&-'
_ALL_BUT_HEALTH = (
    "metadata,inference,shared-memory,model-config,model-repository,statistics,trace,logging"
)


class ServerError(MoEError):
    """The server did not start, or did not last."""


def _model_of(process: psutil.Process) -> list[str]:
    """A backend process is given its model's `name/1/model.py`."""
    return [Path(x).parents[1].name for x in process.cmdline()[1:2] if x.endswith("/model.py")]


class Server:
    def __init__(
        self,
        process: psutil.Popen,
        endpoints: Endpoints,
        scratch: Path,
        api_key: str | None = None,
        output: ServerLog | None = None,
    ) -> None:
        self.process, self.endpoints, self._scratch = process, endpoints, scratch
        self._api_key, self._output = api_key, output or ServerLog()
        self.companions: Companions | None = None  # if clients may load and unload models
        self._had_backend: set[str] = set()  # models
        self.url = endpoints.address(endpoints.grpc)
        self._dead_for = 0

    def wait_until_ready(self, stop: threading.Event) -> bool:
        """False if `stop` is set first."""
        with self._output.starting():
            while not stop.wait(_POLL_SECONDS):
                if self.process.poll() is not None:
                    self.kill()
                    raise ServerError(self._output.why_it_failed())
                self._check_backends()
                if self.endpoints.get(self.endpoints.http, "/v2/health/ready") is not None:
                    return True
        return False

    def watch(self, stop: threading.Event) -> None:
        """Until `stop` is set."""
        with contextlib.closing(Watchdog(self.url, self._api_key)) as watchdog:
            while not stop.wait(_POLL_SECONDS):
                if self.process.poll() is not None:
                    ending = f"tritonserver ended with status {self.process.returncode}"
                    raise ServerError(ending + self._output.pointer)
                self._check_backends()
                if self.companions:
                    self.companions.follow()
                if watchdog.verdict:
                    self.kill()
                    raise ServerError(f"the server has stopped answering ({watchdog.verdict})")

    def _check_backends(self) -> None:
        """When a backend process dies, Triton goes on waiting for it, or calling itself ready. An
        old release leaves a zombie, and a current one nothing."""
        with contextlib.suppress(psutil.NoSuchProcess):
            children = self.process.children()
            alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
            has_zombie = len(alive) < len(children)
            living = {model for child in alive for model in _model_of(child)}
            self._had_backend |= living
            gone = self._had_backend - living
            if gone and not (gone := gone.intersection(self.endpoints.ready_models(self._api_key))):
                self._had_backend = living  # unloaded
            self._dead_for = self._dead_for + 1 if has_zombie or gone else 0
        if self._dead_for > _DEAD_POLLS:
            self.kill()
            raise ServerError(
                "a model's backend process died, perhaps killed for memory" + self._output.pointer
            )

    def stop(self) -> None:
        if self.process.poll() is None:
            (self._scratch / lifetime.STOPPING).touch()
            self.process.terminate()
        # Triton 24.10's backend process can crash while it stops. Its requests must not be left
        # waiting for the time-out.
        with contextlib.suppress(ServerError):
            end = time.monotonic() + _EXIT_SECONDS + 5
            while self.process.poll() is None and time.monotonic() < end:
                self._check_backends()
                time.sleep(_POLL_SECONDS)
        self.kill()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _key_arguments(key: str, triton: Installation) -> list[str]:
    value = f"${lifetime.KEY_VARIABLE}" if triton.has_preload else key
    flags = "--http-restricted-api", "--grpc-restricted-protocol"
    return [f"{flag}={_ALL_BUT_HEALTH}:{HTTP_KEY_HEADER}={value}" for flag in flags]


def _claim_ports(
    endpoints: Endpoints, access: Access, stack: contextlib.ExitStack
) -> tuple[str, str]:
    """Check that the ports are free. The addresses that Triton is to listen on: gRPC's, and
    HTTP's, which on loopback is behind a relay that lasts as long as `stack`."""
    with contextlib.ExitStack() as held:
        grpc, *http = (
            held.enter_context(listen(endpoints.host, port))
            for port in (endpoints.grpc, endpoints.http, endpoints.metrics)
        )
        if not is_loopback(address := grpc.getsockname()[0]):
            return address, address
        from moe_server.relay import hidden_address, relaying  # a container needs no aiohttp

        grpc.close()
        stack.push(held.pop_all())
        stack.enter_context(relaying(http, hidden := hidden_address(), access))
        return address, hidden


@contextlib.contextmanager
def triton_server(
    repository: Path,
    endpoints: Endpoints,
    arguments: Sequence[str] = (),
    access: Access | None = None,
    output: ServerLog | None = None,
) -> Iterator[Server]:
    """A server that is starting. `arguments` are passed on to it."""
    if not any(repository.glob("*/config.pbtxt")):
        raise ConfigError(f"{repository} is not a model repository; write one with moe-convert")
    access, output = access or Access(), output or ServerLog(is_quiet=True)
    with contextlib.ExitStack() as stack:
        bound, http_address = _claim_ports(endpoints, access, stack)
        scratch = stack.enter_context(scratch_folder())
        triton = find_triton(scratch)
        if triton.embedded and not is_loopback(bound):
            log.warning(
                "warning: listening on %s with Triton 24.10, which has published remote code "
                "execution flaws (CVE-2025-23319 and others). Deploy a current container.",
                endpoints.host,
            )
        # Triton puts a model's path, unquoted, in a shell command, so it gets one of our choosing.
        (scratch / "models").symlink_to(repository.resolve())
        command = [
            *triton.command,
            f"--model-repository={scratch}/models",
            *(f"--{kind}-port={getattr(endpoints, kind)}" for kind in ("http", "grpc", "metrics")),
            f"--http-address={http_address}",
            f"--metrics-address={http_address}",
            f"--grpc-address={f'[{bound}]' if ':' in bound else bound}",
            f"--backend-config=python,shm-region-prefix-name={regions_of(scratch)}",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            "--disable-auto-complete-config",
            "--pinned-memory-pool-byte-size=0",
            "--allow-gpu-metrics=false",
            "--log-info=false",
            "--log-warning=false",
            *(_key_arguments(access.api_key, triton) if access.api_key else ()),
            *with_companions(arguments, repository),
        ]
        is_explicit = any(argument.endswith("explicit") for argument in arguments)
        variables = {
            lifetime.SCRATCH_VARIABLE: str(scratch),
            lifetime.KEY_VARIABLE: access.api_key or "",
            lifetime.CONTROL_VARIABLE: endpoints.address(endpoints.grpc) * is_explicit,
        }
        stack.enter_context(output.opened())
        log.info("Starting Triton%s", f", with its log in {output.path}" if output.path else "")
        process = psutil.Popen(
            ["/bin/sh", "-c", _WITH_WATCHDOG, "sh", *command],
            env=triton.environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        output.follow(process.stdout)
        server = Server(process, endpoints, scratch, access.api_key, output)
        if is_explicit:
            server.companions = Companions(endpoints, access.api_key)
        try:
            yield server
        finally:
            server.stop()
            process.stdin.close()


def stop_signal() -> threading.Event:
    """An event that Ctrl-C and SIGTERM set."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
