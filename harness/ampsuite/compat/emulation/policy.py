"""Makes CPU autocast cast as the installed wheel's CUDA autocast would."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampsuite.common.gpus import FIRST_EMULATED_RELEASE
from ampsuite.compat import autocast_rules as rules
from ampsuite.compat.api import at_least, autocast_state
from ampsuite.compat.tensors import map_tensors
from ampsuite.compat.watchpoints import never_compile
from ampsuite.errors import UserError

# On a GPU these become one call of cuDNN, which autocast runs in 16 bits.
_RECURRENT = [
    f"aten::{layer}.{overload}"
    for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
]
_DTYPE_PATTERNS = ([torch.float32], [torch.float16], [torch.float16, torch.float32])
_is_applied = False


@contextlib.contextmanager
def cuda_policy() -> Iterator[None]:
    """Inside, on every thread, `torch.autocast("cpu")` follows CUDA's rules and refusals."""
    global _is_applied
    if not at_least(FIRST_EMULATED_RELEASE):
        needed = f"torch {FIRST_EMULATED_RELEASE} or later"
        raise UserError(f"emulating CUDA needs {needed}, and this is {torch.__version__}")
    if _is_applied:
        yield
        return
    with rules.cpu_autocast_kernels(_kernels()):
        _is_applied = True
        try:
            yield
        finally:
            _is_applied = False


@functools.cache
def _kernels() -> dict[str, Any]:
    """Where the two agree the CPU's own kernel stays, and with it torch's cache of cast weights."""
    on_cpu, on_cuda = rules.ruled_ops("cpu"), rules.ruled_ops("cuda")
    agreed = set(filter(_agree, on_cpu.keys() & on_cuda.keys()))
    return {
        **dict.fromkeys(on_cpu.keys() - on_cuda.keys(), rules.LEAVE_ALONE),
        **{name: _as_on_cuda(op) for name, op in on_cuda.items() if name not in agreed},
        **{name: _as_in_cudnn(rules.aten_op(name)) for name in _RECURRENT},
    }


def _agree(name: str) -> bool:
    """Whether the CPU's and CUDA's autocast cast this op's operands alike."""
    op = rules.aten_op(name)

    def answer(device: str, pattern: list[torch.dtype]) -> rules.PassedOn | str:
        dtypes = itertools.cycle(pattern)
        args = rules.example_arguments(op, lambda: torch.empty(0, dtype=next(dtypes)))
        return rules.ask(device, torch.float16, op, args, {})

    return all(answer("cpu", each) == answer("cuda", each) for each in _DTYPE_PATTERNS)


def _as_on_cuda(op: Any) -> Callable[..., Any]:
    """A CPU autocast kernel that casts as CUDA's does, which is asked once per set of dtypes."""
    answers: dict[Any, rules.PassedOn | str] = {}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = autocast_state("cpu")[1]
        asked = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
        key = (dtype, rules.operand_dtypes((args, kwargs)), *asked)
        if key not in answers:
            answers[key] = rules.ask("cuda", dtype, op, args, kwargs)
        if isinstance(answer := answers[key], str):
            raise RuntimeError(answer)
        with rules.below_cpu_autocast():
            wanted = iter(answer.operands)
            args, kwargs = map_tensors(lambda each: each.to(next(wanted)), (args, kwargs))
            if answer.result_dtype is None or asked:
                return op(*args, **kwargs)
            whole = args if answer.op is op else rules.with_defaults(op, args)
            return answer.op(*whole, **kwargs, dtype=answer.result_dtype)

    never_compile(kernel.__code__)
    return kernel


def _as_in_cudnn(op: Any) -> Callable[..., Any]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(autocast_state("cpu")[1]) if is_cast else tensor

    def kernel(*args: Any) -> Any:
        # oneDNN's recurrent kernels need 16-bit instructions, which many processors lack.
        with rules.below_cpu_autocast(), rules.without_onednn():
            return op(*map_tensors(cast, args))

    never_compile(kernel.__code__)
    return kernel
