"""Copy an expert to the device, or compute it where it lies? Plain numbers, like the policy."""

from collections.abc import Mapping
from dataclasses import dataclass

MOST_FOR_HOST = 256  # tokens; with more, the link is faster than the CPU for nearly every expert


@dataclass(frozen=True)
class Speeds:
    """Seconds for one expert. The device's own arithmetic is small beside any of them."""

    copy: float
    first_row: float  # on the CPU, which reads the weights for it
    further_row: float


def keep_on_host(rows: Mapping[int, int], speeds: Speeds, queued: int = 0) -> list[int]:
    """Of the experts that only the host has, each with its number of rows, those for the CPU. So
    many copies are `queued` before theirs.

    The link and the CPU work side by side, so the later of the two should finish as early as it
    can. A copy takes as long for any expert, so the CPU gets those with the fewest rows.
    """
    kept, computing = list[int](), 0.0
    for key in sorted(rows, key=rows.__getitem__):
        computing += speeds.first_row + (rows[key] - 1) * speeds.further_row
        if computing >= (queued + len(rows) - len(kept)) * speeds.copy:
            break
        kept.append(key)
    return kept
