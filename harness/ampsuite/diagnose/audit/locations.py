"""Tracks which module of a model is running, and which line of its code."""

import contextlib
import functools
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampsuite.common.text import printable
from ampsuite.diagnose import sites

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class CodeLine:
    module: str | None  # the innermost that was running; None outside the model
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    def quoted(self) -> str:
        """With the line's own text."""
        return printable(f"{self}  {linecache.getline(self.file, self.line).strip()}".strip())


def code_line(module: str | None, error: BaseException | None = None) -> CodeLine:
    """The line outside torch that is running, or that raised the error."""
    site = sites.outside_torch(error)
    return CodeLine(module, site.file, site.line)


def is_inside(name: str, outer: str) -> bool:
    """For names from `named_modules()`, in which "" is the whole model."""
    return name != outer and (not outer or name.startswith(f"{outer}."))


def restore_later(module: "nn.Module", name: str, undo: contextlib.ExitStack) -> None:
    """Has `undo` put an attribute of this instance back, or remove it if there is none yet."""
    own = vars(module)
    if name in own:
        undo.callback(own.update, {name: own[name]})
    else:
        undo.callback(own.pop, name, None)


class ModuleStack:
    """The names of the modules that are running, the outermost first."""

    def __init__(self, on_output: Callable[[str, Any], None] | None = None) -> None:
        self.running: list[str] = []
        self.failed_in: str | None = None  # where the exception now in flight was raised
        self._on_output = on_output

    @property
    def module(self) -> str | None:
        return self.running[-1] if self.running else None

    def line(self) -> CodeLine:
        return code_line(self.module)

    def follow(self, model: "nn.Module", undo: contextlib.ExitStack) -> None:
        """Wraps each `forward`. A hook would miss direct calls of `module.forward(x)`."""
        for name, module in model.named_modules():
            if hasattr(module, "forward"):  # a scripted container may have none
                forward = module.forward
                restore_later(module, "forward", undo)
                wrapper = vars(module)["forward"] = functools.partial(self._call, name, forward)
                vars(wrapper)["__wrapped__"] = forward  # libraries inspect its signature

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
