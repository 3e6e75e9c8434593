"""Shortcuts that torch takes by default. Doing without one tells whether it is to blame."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch

from ampsuite.sweep.trial import SweepTrial


@contextlib.contextmanager
def _off(read: Callable[[], bool], write: Callable[[bool], object]) -> Iterator[None]:
    before = read()
    write(False)
    try:
        yield
    finally:
        write(before)


def turned_off(trial: SweepTrial) -> Iterator[tuple[str, AbstractContextManager[None]]]:
    """Each one that the trial could meet: its name, and a context without it."""
    if not trial.sample.members or trial.transform.whole:
        return
    yield "weight-cache", _off(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
    if not trial.training and hasattr(torch.backends, "mha"):
        mha = torch.backends.mha
        yield "fast-path", _off(mha.get_fastpath_enabled, mha.set_fastpath_enabled)


def without_onednn() -> AbstractContextManager[None]:
    """Autocast has rules for some of oneDNN's kernels that the plain ones lack."""
    backend = torch.backends.mkldnn
    return _off(lambda: bool(backend.enabled), lambda on: setattr(backend, "enabled", on))
