"""The line on stderr that shows what a long run is doing."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from tqdm import tqdm

_DELAY = 3  # seconds, so that a short run shows nothing
_INTERVAL_ON_A_TERMINAL, _INTERVAL_IN_A_LOG = 0.5, 10


class Progress:
    def __init__(self, bar: tqdm[NoReturn]) -> None:
        self._bar = bar

    def show(self, step: str) -> None:
        self._bar.set_description_str(step, refresh=False)
        self._bar.update(0)

    def say(self, line: str) -> None:
        """Print a line that stays."""
        if self._bar.format_dict["elapsed"] >= _DELAY:
            self._bar.clear()
        print(f"fx-samepad: {line}", file=sys.stderr)


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show a progress line. A thread keeps its clock going, since one export can take minutes."""
    interval = _INTERVAL_ON_A_TERMINAL if sys.stderr.isatty() else _INTERVAL_IN_A_LOG
    layout = "fx-samepad: {desc} [{elapsed}]"
    done = threading.Event()
    with tqdm(
        bar_format=layout, delay=_DELAY, mininterval=interval, miniters=0, leave=False
    ) as bar:

        def tick() -> None:
            while not done.wait(_INTERVAL_ON_A_TERMINAL):
                bar.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield Progress(bar)
        finally:
            done.set()
            clock.join()
