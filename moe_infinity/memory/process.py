"""A forked child has a copy of its parent's objects, but none of their threads."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from moe_infinity.errors import StoppedError


class Process:
    """The one in which this object was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        """Before any lock is taken, as a thread that the child lacks may hold it."""
        if not self.is_current:
            raise StoppedError(
                "this model was loaded before a fork, and its threads are the parent's; load it "
                "in the process that uses it"
            )

    def finalize(self, owner: object, close: Callable[[], object]) -> "weakref.finalize[[], Any]":
        """As `weakref.finalize`, but a child closes nothing: the files are the parent's too."""
        return weakref.finalize(owner, lambda: self.is_current and close())
