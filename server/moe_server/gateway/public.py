"""The routes that need no key: the page's files, the API's description, health and metrics."""

import urllib.request
from pathlib import Path

import jinja2
from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from moe_client.apis.base import ApiError, Json
from moe_server.gateway.openapi import describe, type_of

_FILES = {path.name: path for path in (Path(__file__).parent / "page").iterdir()}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Even if text did become markup, it could run no script and reach no other host.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
_METRICS_SECONDS = 5

public = APIRouter()


@public.get("/", include_in_schema=False)
def _page() -> Response:
    return _file("index.html")


@public.get("/page/{name}", include_in_schema=False)
def _file(name: str) -> Response:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES.get(path.suffix))


@public.get("/openapi.json", include_in_schema=False)
def _openapi(request: Request) -> Json:
    return describe(request.app)


@public.get("/docs", include_in_schema=False)
def _docs(request: Request) -> Response:
    """FastAPI's own page would load Swagger UI from another host."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    page = templates.get_template("docs.html").render(api=describe(request.app), type_of=type_of)
    return Response(page, headers=_HEADERS, media_type="text/html")


@public.get("/health", summary="200 only if a request would be answered. It needs no key")
def _health(request: Request) -> Response:
    # It gives no reason, as one may name the server's files.
    return Response(status_code=503 if request.app.state.health.problem() else 200)


@public.get("/metrics", summary="Triton's and the engine's, for Prometheus. It needs no key")
def _metrics(request: Request) -> Response:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request.app.state.metrics_url or "", timeout=_METRICS_SECONDS) as page:
            return Response(page.read(), media_type=page.headers["content-type"])
    except (OSError, ValueError):
        raise ApiError(503, "Triton's metrics cannot be reached; see --metrics-url") from None
