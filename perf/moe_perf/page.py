"""What the open page costs the engine, with the browser on the same cores."""

import logging
import shutil
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from moe_client import Client
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError
from moe_perf.report import print_table
from moe_perf.systems.served import engine_process, serving
from moe_perf.whole_model import WHOLE, model_file, read_routes
from moe_perf.workloads import DEFAULT_MODEL
from moe_server.access import Access
from moe_server.endpoints import listen

log = logging.getLogger(__name__)

_QUESTION = "Write a long tutorial on sorting in Python, with headings, lists and code."
_MODES = "no page", "watching", "chatting"


def _from_a_client(url: str, tokens: int) -> float:
    with Client(url) as client:
        chat = [{"role": "user", "content": _QUESTION}]
        times = [time.perf_counter() for _ in client.stream(chat, max_tokens=tokens, temperature=0)]
    return (len(times) - 1) / (times[-1] - times[0])


def _type_the_question(page: Any, tokens: int) -> None:
    page.click("#open-settings")
    page.fill("[name=temperature]", "0")
    page.fill("[name=max_tokens]", str(tokens))
    page.keyboard.press("Escape")
    page.click("#new-chat")
    page.fill("#prompt", _QUESTION)


def _from_the_page(page: Any) -> float:
    """Playwright's own ways of waiting look at every frame, which would cost more than the page."""
    speed: float = page.evaluate("""async () => {
        const { conversations } = await import("/page/store.js");
        const send = document.getElementById("send");
        send.click();
        await new Promise((ended) => {
            new MutationObserver(() => send.hidden || ended()).observe(send, { attributes: true });
        });
        return conversations()[0].messages[1].speed;
    }""")
    return speed


def _cpu_seconds_beside(engine: psutil.Process) -> dict[int, float]:
    """Of the browser, the gateway and Triton, by process."""
    family = {psutil.Process(), *psutil.Process().children(recursive=True)} - {engine}
    found = (x.as_dict(["pid", "cpu_times"]) for x in family if x.is_running())
    return {x["pid"]: x["cpu_times"].user + x["cpu_times"].system for x in found}


def main(
    model: str = DEFAULT_MODEL,
    routes: Annotated[
        Path | None, typer.Option(help="In place of a model, the whole one of `offload`.")
    ] = None,
    limit: str = "1536MiB",
    tokens: int = 48,
    rounds: Annotated[int, typer.Option(min=2)] = 45,
) -> None:
    """Decode with no page, with one that shows the engine, and with one that also chats."""
    from playwright.sync_api import sync_playwright

    from moe_server.gateway import app

    if (chromium := shutil.which("chromium")) is None:
        raise ConfigError("this needs `chromium` on PATH")
    weights = str(model_file(read_routes(routes), WHOLE)) if routes else model
    speeds, shares = ({mode: list[float]() for mode in _MODES} for _ in range(2))
    with (
        serving(weights, Config.parse(memory_limit=limit)) as server,
        listen("127.0.0.1", 0) as front,
        app.serving(front, app.create_app(server.url, Access())),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        engine = engine_process(server)
        page, address = browser.new_page(), f"http://127.0.0.1:{front.getsockname()[1]}"
        _from_a_client(server.url, tokens)
        for turn in range(rounds):
            for mode in _MODES[turn % 3 :] + _MODES[: turn % 3]:
                page.goto("about:blank" if mode == "no page" else address)
                if is_chat := mode == "chatting":
                    _type_the_question(page, tokens)
                time.sleep(1)
                start, before = time.perf_counter(), _cpu_seconds_beside(engine)
                speed = _from_the_page(page) if is_chat else _from_a_client(server.url, tokens)
                spent = sum(
                    x - before.get(pid, 0) for pid, x in _cpu_seconds_beside(engine).items()
                )
                speeds[mode].append(speed)
                shares[mode].append(spent / (time.perf_counter() - start))
                log.info("%s: %.2f tokens/s", mode, speed)

    def row(mode: str) -> list[str]:
        ratios = [x / alone for x, alone in zip(speeds[mode], speeds["no page"], strict=True)]
        rate, ratio, share = map(statistics.median, (speeds[mode], ratios, shares[mode]))
        error = 1.25 * statistics.stdev(ratios) / len(ratios) ** 0.5  # of a median
        return [mode, f"{rate:.2f}", f"{ratio:.3f} ± {error:.3f}", f"{share:.1%}"]

    print_table(
        ["", "tokens/s", "ratio within a round", "of a core, beside the engine"],
        map(row, _MODES),
        "Medians, and a standard error",
    )
