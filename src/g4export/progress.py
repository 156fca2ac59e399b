"""How long work tells the user about itself. The library is silent; the command line passes its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class Progress:
    @contextlib.contextmanager
    def stage(self, title: str, total: int = 0, /) -> Iterator[Callable[[int], object]]:
        """Yields a function that takes how much of `total` has been done since its last call."""
        yield lambda done: None
