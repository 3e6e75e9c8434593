"""Reproduction and regression suite for PyTorch mixed precision."""

from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # These need torch, which most commands never import.
    if name == "watch":
        from ampsuite.diagnose.doctor.session import watch

        return watch
    if name == "audit":
        from ampsuite.diagnose.audit.api import audit

        return audit
    raise AttributeError(f"module 'ampsuite' has no attribute {name!r}")
