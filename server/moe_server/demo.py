"""`make demo`: serve a model that does not fit in its limit, ask it two things, and stop."""

import time
from typing import Annotated

import typer

from moe_client import Client
from moe_client.terminal import new_app
from moe_converter.options import explaining_errors, log_with, with_config_flags
from moe_converter.repository import convert
from moe_infinity.config import Config
from moe_infinity.loading.preflight import obtain
from moe_server.endpoints import Endpoints
from moe_server.launcher import stop_signal, triton_server
from moe_server.scratch import scratch_folder
from moe_server.server_log import ServerLog, usual_file

QUESTIONS = (
    "Explain in three sentences why the sky is blue.",
    "Write a Python function that checks whether a word is a palindrome.",
)

app = new_app()


@app.command()
@explaining_errors
@with_config_flags
def main(config: Config, model: Annotated[str, typer.Option()]) -> None:
    log_with(output := ServerLog(usual_file()))
    obtain(model, config, apart=True)
    endpoints, stop = Endpoints.unused(), stop_signal()
    with scratch_folder() as scratch:
        convert(model, config, scratch / "models")
        with triton_server(scratch / "models", endpoints, output=output) as server:
            if not server.wait_until_ready(stop):
                server.kill()
                return
            output.is_quiet = True  # or its lines would land in the answers
            with Client(server.url) as client:
                for question in QUESTIONS:
                    print(f"\n> {question}\n")
                    chat, times = [{"role": "user", "content": question}], []
                    for chunk in client.stream(chat, max_tokens=128, temperature=0):
                        if stop.is_set():
                            return
                        print(chunk.text, end="", flush=True)
                        times.append(time.monotonic())
                    print(f"\n\n[{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s]")
            time.sleep(0.5)  # until the metrics are next published
            hits, misses = (endpoints.metric(f"moe_expert_{k}_total") for k in ("hits", "misses"))
            print(f"[expert hit rate {hits / max(1, hits + misses):.0%}, prefetches included]")


if __name__ == "__main__":
    app()
