"""The child process of sandbox.py. It imports nothing of ours, and ends with its input."""

import contextlib
import ctypes
import functools
import json
import mmap
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import llguidance
from jinja2.utils import Namespace

STACK_BYTES = 4 << 20
GRAMMAR_LIMITS = llguidance.LLParserLimits(max_lexer_states=20_000, verbose_errors=False)


def render(source: str, variables: dict[str, Any], longest: int) -> str | int:
    """The text, or only its length if that is past `longest`."""
    text = _compiled(source).render(variables)
    return text if len(text) <= longest else len(text)


def find(source: str, variables: dict[str, Any], pattern: str) -> list[str]:
    """The matches in the text, in the order in which they first come."""
    return list(dict.fromkeys(re.findall(pattern, _compiled(source).render(variables))))


def try_grammar(grammar: str) -> None:
    """The vocabulary is of bytes, with one control token for all."""
    grammar = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
    vocabulary = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=GRAMMAR_LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())


class _Namespace(Namespace):
    """Its attributes must not pass for Python's own, such as `__html__`."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Environment(jinja2.sandbox.SandboxedEnvironment):
    """A template may change its lists, as Kimi's do: each job has its own copy of everything."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A namespace holds only what has been checked. Checking it again is most of the time of a
        template that scans the conversation for each message, as Gemma 4's does."""
        if type(obj) is _Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)


class _Generation(jinja2.ext.Extension):
    """Marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    value = list(value) if isinstance(value, Iterator) else value  # as `map` gives
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    """In the dialect of transformers' `apply_chat_template`."""
    extensions = _Generation, jinja2.ext.LoopControlExtension
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _tojson
    functions = {
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return environment.from_string(source, functions)


def _sizes() -> list[int]:
    """This process's address space, and its resident memory."""
    return [int(x) * mmap.PAGESIZE for x in Path("/proc/self/statm").read_text().split()[:2]]


def _limited(job: Callable[..., Any], payload: bytes, seconds: float, memory: int) -> bytes:
    (mapped, resident), usual = _sizes(), resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(ValueError):  # there is a lower one already
        resource.setrlimit(resource.RLIMIT_AS, (mapped + memory, usual[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        reply = {"value": job(*json.loads(payload))}
    except MemoryError:
        os.abort()  # as Rust does
    except Exception as error:
        reply = {"error": [f"{error!s:.1000}", type(error).__name__]}
    signal.setitimer(signal.ITIMER_PROF, 0)
    resource.setrlimit(resource.RLIMIT_AS, usual)
    reply["peak_bytes"] = _sizes()[1] - resident
    return json.dumps(reply, ensure_ascii=False).encode(errors="surrogatepass")


def _serve() -> None:
    jobs: dict[str, Any] = {job.__name__: job for job in (render, find, try_grammar)}
    requests, replies, libc = sys.stdin.buffer, sys.stdout.buffer, ctypes.CDLL(None)
    for header in requests:
        name, seconds, memory = json.loads(header)
        replies.write(_limited(jobs[name], requests.readline(), seconds, memory) + b"\n")
        replies.flush()
        libc.malloc_trim(0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, the kernel takes us and not the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
