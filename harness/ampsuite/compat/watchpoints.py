"""The private and release-dependent names through which the doctor and the audit watch a run."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from ampsuite.compat.api import at_least, autocast_state, set_autocast_state

GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
Scheduler: Any = getattr(lr_scheduler, "LRScheduler", None) or lr_scheduler._LRScheduler
MODULE_CONVERSION = "_apply"  # what half(), to() and their kin all come down to
REPLICATE = "_replicate_for_data_parallel"  # a module's method, which DataParallel calls
CLIP_WITH_NORM = "clip_grads_with_norm_"
_OP_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._tensor"}

untraced = torch._C.DisableTorchFunction

# Before 2.1, function modes miss calls and mishandle some arguments.
CAN_TRACE = at_least("2.1")
FunctionMode: Any = torch.overrides.TorchFunctionMode
_DEVICE_MODE_STAYS_BELOW = at_least("2.6")
HAS_STEP_HOOKS = at_least("2.0")
# Whether a cast that autocast cached under `no_grad` is served to a later pass with grad.
CACHES_WITHOUT_GRAPH = not at_least("2.11")
# Whether fused SGD makes its momentum buffer with `empty_like`, so that it is zero only by chance.
FUSED_MOMENTUM_IS_UNSET = not at_least("2.16.1")


def _never() -> bool:
    return False


is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_compiling", getattr(torch._utils, "is_compiling", _never)
)
_in_transform: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", _never)
_eval_frame: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
# Sets the compiler's frame callback and returns the one before; None turns it off.
swap_compiler: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda _: None)


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_symbolic() -> bool:
    """In torch.func, jit.trace and a CUDA graph's capture, a look at a tensor fails or is kept."""
    return bool(_in_transform() or torch._C._get_tracing_state() or is_capturing())


def is_torchs_own(function: Any) -> bool:
    """Whether it is a tensor's method, or a function of `torch` or `torch.nn.functional`."""
    module = getattr(function, "__module__", None)
    if module is None:
        return hasattr(function, "__objclass__")
    return module in _OP_MODULES or module.startswith("torch._C")


def never_compile(code: types.CodeType) -> None:
    if hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)
    elif hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(code, strategy)


def is_compiled(module: torch.nn.Module) -> bool:
    compiled_in_place = getattr(module, "_compiled_call_impl", None) is not None
    return compiled_in_place or type(module).__name__ == "OptimizedModule"


def function_modes() -> list[Any]:
    """This thread's function modes, the outermost first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def is_default_device_mode(mode: Any) -> bool:
    """Whether it is that mode, in a release that can end it with another mode on top."""
    held = getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None)
    return _DEVICE_MODE_STAYS_BELOW and mode is getattr(held, "device_context", held)


def push_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def remove_mode(mode: Any) -> bool:
    """Takes the mode out wherever it lies in the stack; false if it was not there."""
    modes = function_modes()
    if not any(each is mode for each in modes):
        return False
    for _ in modes:
        torch._C._pop_torch_function_stack()
    for each in modes:
        if each is not mode:
            push_mode(each)
    return True


def add_step_hooks(before: Callable[..., None], after: Callable[..., None]) -> list[Any]:
    registry = sys.modules["torch.optim.optimizer"]
    return [
        registry.register_optimizer_step_pre_hook(before),
        registry.register_optimizer_step_post_hook(after),
    ]


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Unlike `torch.autocast(enabled=False)`, this leaves the cache of casts alone."""
    states = {device: autocast_state(device) for device in ("cpu", "cuda")}
    for device, (_, dtype) in states.items():
        set_autocast_state(device, False, dtype)
    try:
        yield
    finally:
        for device, state in states.items():
            set_autocast_state(device, *state)


def autocast_depth() -> int:
    torch._C.autocast_increment_nesting()
    return int(torch._C.autocast_decrement_nesting())


def version(tensor: torch.Tensor) -> int:
    """Counts in-place changes, except those made through `.data`."""
    return int(tensor._version)


def gradient_marks(params: list[torch.Tensor]) -> list[tuple[int, int] | None]:
    """For each parameter, something that changes when its gradient does."""
    return [None if (grad := p.grad) is None else (id(grad), grad._version) for p in params]


def scale_tensor(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


def overflow_flags(scaler: Any, optimizer: Any) -> list[torch.Tensor]:
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    return list(state.get("found_inf_per_device", {}).values())


def unscales_in_kernel(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def runs_step_hooks(optimizer: Any) -> bool:
    return bool(getattr(type(optimizer).step, "hooked", False))


def gradient_hooks(param: torch.Tensor) -> list[Callable[..., Any]]:
    late = getattr(param, "_post_accumulate_grad_hooks", None) or {}
    return [*(param._backward_hooks or {}).values(), *late.values()]


def own_parameters(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return (param for param in module._parameters.values() if param is not None)


def members(module: torch.nn.Module) -> dict[str, Any]:
    return {**vars(module), **module._parameters, **module._buffers, **module._modules}


def metadata(node: Any) -> dict[str, Any]:
    """torch's stubs call this attribute of an autograd node a method."""
    return node.metadata


def constant_factor(node: Any) -> Any:
    """What a multiplication's node multiplies by, if it is one."""
    return getattr(node, "_saved_other", None) if type(node).__name__ == "MulBackward0" else None


def custom_function(node: Any) -> Any:
    """The `autograd.Function` behind a node, or None for a built-in op."""
    return getattr(node, "_forward_cls", None)


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each tensor's 2-norm in fp32, on the first one's device."""
    each = [torch.linalg.vector_norm(tensor, dtype=_wide(tensor)) for tensor in tensors]
    return torch.stack([norm.to(each[0].device, torch.float32) for norm in each])


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def collectives_so_far() -> int | None:
    """A clock that all ranks share without talking: how many collectives have run."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None
