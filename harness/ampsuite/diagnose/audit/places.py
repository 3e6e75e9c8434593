"""Which module is running, and which line of it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ampsuite.diagnose import sites
from ampsuite.diagnose.audit.results import CodeLine


def innermost_outside_torch(module: str | None, error: BaseException | None = None) -> CodeLine:
    site = sites.outside_torch(error)
    return CodeLine(module, site.file, site.line)


def has_code_of_its_own(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


def is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def wrap(module: nn.Module, wrapper: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Calls become `wrapper(forward, ...)`. Unlike a hook, this sees `module.forward(x)` too."""
    own, forward = vars(module), module.forward
    if "forward" in own:
        undo.callback(own.update, forward=forward)
    else:
        undo.callback(own.pop, "forward", None)
    # A partial, and no closure, so that a copy of the module calls its own weights.
    own["forward"] = functools.partial(wrapper, forward)
    own["forward"].__wrapped__ = forward


class Whereabouts:
    def __init__(self, on_output: Callable[[str, Any], None] | None = None) -> None:
        self.running: list[str] = []
        self.failed_in: str | None = None
        self._on_output = on_output

    @property
    def module(self) -> str | None:
        return self.running[-1] if self.running else None

    def line(self) -> CodeLine:
        return innermost_outside_torch(self.module)

    def follow(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        for name, module in model.named_modules():
            if hasattr(module, "forward"):  # a scripted container may have none
                wrap(module, functools.partial(self._call, name), undo)

    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(name)
        try:
            output = forward(*args, **kwargs)
        except Exception:
            self.failed_in = name if self.failed_in is None else self.failed_in
            raise
        finally:
            self.running.pop()
        self.failed_in = None
        if self._on_output:
            self._on_output(name, output)
        return output
