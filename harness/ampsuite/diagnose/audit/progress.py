"""A bar on a terminal or in a notebook, once the work has lasted a second."""

import sys
import time

_WIDTH = 24
_QUIET_SECONDS = 1.0


class ProgressBar:
    def __init__(self, stages: int) -> None:
        self._stages, self._done, self._passes, self._passes_here = stages, -1, 0, 0
        self._label, self._drawn = "", 0
        self._started = time.monotonic()
        self._shows = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)

    def stage(self, label: str) -> None:
        self._done, self._passes_here, self._label = self._done + 1, 0, label

    def count_pass(self) -> None:
        self._passes += 1
        self._passes_here += 1
        elapsed = time.monotonic() - self._started
        if self._shows and elapsed > _QUIET_SECONDS:
            # A search's length is not known, so the bar only nears the end of its stage.
            share = (self._done + self._passes_here / (self._passes_here + 8)) / self._stages
            bar = ("#" * round(share * _WIDTH)).ljust(_WIDTH, "-")
            self._draw(f"[{bar}] {self._label}, pass {self._passes}, {elapsed:.0f} s")

    def close(self) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text.ljust(self._drawn)}\r", end="", file=sys.stderr, flush=True)
        self._drawn = len(text)
