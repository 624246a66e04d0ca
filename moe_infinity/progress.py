"""Work that takes long enough for a user to want a progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress


class Advance(NamedTuple):
    what: str
    done: int
    total: int


# A process whose terminal belongs to another sets this, and then draws nothing itself.
listener: Callable[[Advance], None] | None = None


@contextlib.contextmanager
def tracking(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how much is done."""
    if tell := listener:
        try:
            yield lambda done: tell(Advance(what, done, total))
        finally:
            tell(Advance(what, total, total))
        return
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)
