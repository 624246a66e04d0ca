"""The systems that are compared. Each runs in a process that imports only its own module."""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Setup:
    weights: str  # a checkpoint's folder, or a GGUF file
    threads: int
    limit: int | None  # bytes
    streams: int
    context: int  # the most tokens that the sequences of one batch have together
    scratch: str  # a folder that is deleted afterwards
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any]:
        """For this project's own systems."""
        return self.options | {"memory_limit": self.limit, "num_threads": self.threads}


class System(Protocol):
    def run(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        """Generate greedily for all prompts at once, with no early stop.

        Returns, for each n, the seconds from the call until every prompt had its nth token.
        """

    def counters(self) -> dict[str, float]:
        """Any of its own, since its start."""

    def close(self) -> dict[str, Any]:
        """Returns any figures of its own."""
