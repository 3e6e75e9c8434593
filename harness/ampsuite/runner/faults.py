"""Whose fault an exception is: torch's, the case's or the machine's."""

import dis
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

import torch

from ampsuite.case.run import SetupError
from ampsuite.case.trace import Failure
from ampsuite.compat import emulation

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED", re.I)
# After any of these, the process cannot trust its CUDA context, or has none.
_GPU_LOST = re.compile(
    r"device-side assert|busy or unavailable|illegal (memory access|instruction)"
    r"|misaligned address|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)"
    r"|CUDA (driver|unknown) |CUDA error: (unknown error|initialization error|system |hardware )"
    r"|no CUDA-capable device|No CUDA GPUs are available|Found no NVIDIA driver|fallen off the bus"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR|MAPPING)"
    r"|nccl(UnhandledCuda|System|Internal|Remote)Error"
)
# torch's C++ raises in its caller's frame, and a missing attribute of None is a lost gradient.
_ABOUT_TORCH = re.compile(r"ScalarType|dtype|Half|BFloat16|'NoneType' object (has no|is not sub)")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def lost_the_gpu(error: BaseException) -> bool:
    return any(_GPU_LOST.search(str(each)) for each in _with_causes(error))


def is_ctrl_c(error: BaseException) -> bool:
    """A `raise KeyboardInterrupt` in a case is not."""
    last = _innermost(error)
    return isinstance(error, KeyboardInterrupt) and not (last and _at_a_raise(last))


def describe_failure(error: BaseException) -> Failure:
    last, poisons = _innermost(error), lost_the_gpu(error)
    outside_torch = last is not None and not _in_torch(last)
    a_slip = isinstance(error, TypeError | NameError | AttributeError) and outside_torch
    a_slip = a_slip and not _ABOUT_TORCH.search(str(error))
    no_error = not isinstance(error, Exception)  # such as SystemExit
    return Failure(
        types=tuple(kind.__name__ for kind in type(error).__mro__),
        text=str(error).encode(errors="replace").decode(),
        function=last.tb_frame.f_code.co_name if last else "",
        by_case=last is not None and outside_torch and _at_a_raise(last),
        fatal=isinstance(error, SetupError | ImportError | OSError)
        or any((no_error, a_slip, poisons, is_out_of_memory(error))),
        poisons=poisons,
        traceback="".join(traceback.format_exception(error)),
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _innermost(error: BaseException) -> TracebackType | None:
    """The emulation's frames stand for torch's C++, which has none."""
    last = entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_globals.get("__package__") != emulation.__name__:
            last = entry
        entry = entry.tb_next
    return last


def _in_torch(place: TracebackType) -> bool:
    return Path(place.tb_frame.f_code.co_filename).is_relative_to(Path(torch.__file__).parent)


def _at_a_raise(place: TracebackType) -> bool:
    return dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
