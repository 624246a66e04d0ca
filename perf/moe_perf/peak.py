"""A process's largest resident size."""

import re
from pathlib import Path


def peak_bytes(pid: int | str = "self") -> int:
    """`ru_maxrss` would not do: it starts from the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
