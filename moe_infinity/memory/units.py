"""Sizes in bytes."""

MIB = 1 << 20


def mib(size: float) -> str:
    return f"{size / MIB:.0f} MiB" if size >= 10 * MIB else f"{size / MIB:.2f} MiB"


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
