"""The private names through which the audit sees each kernel, forward and backward."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from ampsuite.compat.api import at_least

CAST = "to_copy"  # the kernel that every change of dtype comes down to


@dataclass(frozen=True)
class Kernel:
    name: str  # without the underscores at its ends
    arguments: tuple[str, ...]
    written: tuple[str, ...]  # the arguments that it changes
    is_view: bool
    is_random: bool


@functools.cache
def _describe(op: Any) -> Kernel:
    arguments = op._schema.arguments
    aliases = {each.name: each.alias_info for each in arguments if each.alias_info}
    written = tuple(name for name, alias in aliases.items() if alias.is_write)
    return Kernel(
        name=op._schema.name.partition("::")[2].strip("_"),
        arguments=tuple(each.name for each in arguments),
        written=written,
        is_view=bool(aliases) and not written,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    op: Any
    given: dict[str, Any]  # every argument that was passed, by its name
    positional: int

    def run(self, /, **changed: Any) -> Any:
        given = {**self.given, **changed}
        args = [given.pop(name) for name in self.kernel.arguments[: self.positional]]
        return self.op(*args, **given)


class KernelMode(TorchDispatchMode):
    """Hands each kernel to `handle`. It lies below autocast, so it sees the real dtypes."""

    def __init__(self, handle: Callable[[KernelCall], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first kernel imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and at_least("2.1"):
            # With autograd out of the way, `linear` and its kin arrive whole.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        kernel = _describe(func)
        given = {**dict(zip(kernel.arguments, args, strict=False)), **kwargs}
        return self._handle(KernelCall(kernel, func, given, len(args)))


def unwatched() -> contextlib.AbstractContextManager[object]:
    """Kernels inside go past every `KernelMode`."""
    return no_dispatch()


def newest_node() -> int | None:
    """The number of the autograd node that this thread made last."""
    next_number = getattr(torch.autograd, "_get_sequence_nr", None)
    return next_number() - 1 if next_number else None


def running_node() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node() if at_least("2.1") else None
    return None if node is None else node._sequence_nr()


def storage_of(tensor: torch.Tensor) -> int:
    """The same number for a tensor and all its views."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return int((tensor.untyped_storage() if at_least("2.0") else tensor.storage()).data_ptr())


def late_gradient_hooks(leaf: torch.Tensor) -> dict[int, Any]:
    """Those that run once `.grad` is set. An optimizer may step in one."""
    return getattr(leaf, "_post_accumulate_grad_hooks", None) or {}


def without_step_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its attributes, less its hooks and the wrapper that a scheduler puts around `step`."""
    kept = {name: value for name, value in vars(optimizer).items() if name != "step"}
    return {**kept, "_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled and scripted code runs as it was written."""
    dynamo = sys.modules.get("torch._dynamo")
    with contextlib.ExitStack() as stack:
        # TorchScript would bake the first precision's casts into its graph, for good.
        stack.callback(torch._C._jit_set_autocast_mode, torch._C._jit_set_autocast_mode(False))
        stack.enter_context(torch.jit.optimized_execution(False))
        if dynamo and at_least("2.6"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif dynamo and at_least("2.1"):  # it then gives up on a frame that runs under a mode
            stack.enter_context(dynamo.config.patch(suppress_errors=True))
        yield
