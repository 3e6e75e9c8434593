"""Puts stand-ins in the place of torch's functions, and takes them away again."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat.device_entry_points import let_scripts_call
from ampsuite.compat.watchpoints import never_compile

_MISSING = object()
_CASES = ("ampsuite.case.", "ampsuite.cases.", "ampsuite.models.")


class StandIns(contextlib.ExitStack):
    def put(self, owner: Any, name: str, value: Any) -> None:
        """Does nothing where this release lacks the name."""
        if not hasattr(owner, name):
            return
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is _MISSING:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original, and then the call's own arguments."""
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        stand_in.__module__ = getattr(original, "__module__", None) or "torch"
        for function in (stand_in, wrapper):
            never_compile(function.__code__)
        let_scripts_call(stand_in, original)
        self.put(owner, name, stand_in)


def script_is_asking() -> bool:
    """torch and ampsuite have to know that there is no GPU. All other code is told of one."""
    if torch.compiler.is_dynamo_compiling():
        return True
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] not in ("torch", "ampsuite") or module.startswith(_CASES)
