"""How the processes that Triton starts learn that their server is ending, or has."""

import os
import threading
import time
from pathlib import Path

SCRATCH_VARIABLE = "MOE_SERVE_SCRATCH"
KEY_VARIABLE = "MOE_TRITON_API_KEY"  # preload.c puts its value in place of its name
CONTROL_VARIABLE = "MOE_SERVE_CONTROL"  # Triton's gRPC address, if it takes orders to load
STOPPING = "stopping"  # a file there


def die_with_parent() -> None:
    """By looking: the kernel's signal would come when the thread that started us ends."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="moe-orphan", daemon=True).start()


def scratch() -> Path | None:
    """The launcher's folder, if there is a launcher."""
    return Path(found) if (found := os.environ.get(SCRATCH_VARIABLE)) else None


def is_stopping() -> bool:
    """A current Triton waits for open streams before it tells its models anything."""
    return (folder := scratch()) is not None and (folder / STOPPING).exists()
