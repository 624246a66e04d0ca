"""A relay in front of the gateway, which changes nothing and notes what passes."""

import contextlib
import http.client
import http.server
import json
import re
import threading
from dataclasses import dataclass


@dataclass
class Exchange:
    path: str
    request: bytes
    status: int
    response: str

    @property
    def body(self):
        return json.loads(self.request or "{}")

    def _count(self, *names):
        return int(re.findall(rf'"(?:{"|".join(names)})": ?(\d+)', self.response)[-1])

    @property
    def cached_tokens(self):
        return self._count("cached_tokens", "cache_read_input_tokens")

    @property
    def prompt_tokens(self):
        """Anthropic's count leaves the cached ones out."""
        uncounted = self.cached_tokens if self.path.startswith("/v1/messages") else 0
        return self._count("prompt_tokens", "input_tokens") + uncounted


@contextlib.contextmanager
def recording(port):
    """Gives the relay's URL, and its growing list of exchanges."""
    exchanges = []

    class Relay(http.server.BaseHTTPRequestHandler):
        def relay(self):
            request = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 600)) as gateway:
                gateway.request(self.command, self.path, request, dict(self.headers))
                response = gateway.getresponse()
                exchanges.append(exchange := Exchange(self.path, request, response.status, ""))
                self.send_response_only(response.status)
                self.send_header("content-type", response.getheader("content-type", ""))
                self.end_headers()
                while piece := response.read1():
                    exchange.response += piece.decode(errors="replace")
                    with contextlib.suppress(OSError):  # an agent may not wait for its title
                        self.wfile.write(piece)

        do_GET = do_HEAD = do_POST = relay

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", exchanges
        finally:
            server.shutdown()
