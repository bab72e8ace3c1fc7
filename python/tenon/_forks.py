"""What becomes of a lock in a forked child, which lacks the thread that may have held it."""

import os
import weakref
from typing import Protocol


class Repairable(Protocol):
    def _repair_after_fork(self) -> None: ...


_watched: weakref.WeakValueDictionary[int, Repairable] = weakref.WeakValueDictionary()


def repair_in_children(owner: Repairable) -> None:
    """Has each forked child call the owner's `_repair_after_fork` before it goes on."""
    _watched[id(owner)] = owner


def _repair_all() -> None:
    for owner in _watched.values():
        owner._repair_after_fork()


os.register_at_fork(after_in_child=_repair_all)
