"""Runs one side of a trial, and notes all that can be seen of it."""

import contextlib
import functools
import hashlib
import linecache
import sys
import traceback
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ampsuite.compat.api import autocast_state, set_autocast_state
from ampsuite.compat.op_tracing import autocast_ops, ops_of
from ampsuite.compat.state import forget_compiled_code
from ampsuite.sweep import grouping, source
from ampsuite.sweep.pool import KernelFailure
from ampsuite.sweep.subjects.model import Sample
from ampsuite.sweep.trial import EAGER, SweepTrial

_MODULE = "swept"
_ruled_ops = functools.cache(autocast_ops)


@dataclass(frozen=True)
class Refusal:
    message: str  # the first line of the innermost cause
    in_backward: bool
    quote: str  # words by which a script knows it again


@dataclass
class Observed:
    # The outputs, and the gradients of operands and weights.
    tensors: tuple[list[torch.Tensor | None], ...] = ([], [])
    refusal: Refusal | None = None
    warnings: list[str] = field(default_factory=list)
    leaked: list[str] = field(default_factory=list)  # the parts of autocast's state that changed


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> types.CodeType:
    name = f"{_MODULE}_{hashlib.sha1(text.encode()).hexdigest()[:12]}.py"
    linecache.cache[name] = (len(text), None, f"{text}\n".splitlines(True), name)  # for jit.script
    return compile(text, name, "exec")


def execute(texts: list[str]) -> Any:
    """The module that the texts make. It is always the same: dynamo remembers it by its name."""
    module = sys.modules.setdefault(_MODULE, types.ModuleType(_MODULE))
    for name in [name for name in vars(module) if not name.startswith("__")]:
        delattr(module, name)
    for text in texts:
        exec(_compiled(text), vars(module))
    return module


def _state(device: str) -> dict[str, Any]:
    enabled, dtype = autocast_state(device)
    torch.autocast_increment_nesting()
    return {
        "enabled": enabled,
        "dtype": dtype,
        "cache_enabled": torch.is_autocast_cache_enabled(),
        "nesting": torch.autocast_decrement_nesting(),
    }


@contextlib.contextmanager
def restoring(device: str) -> Iterator[list[str]]:
    """Puts autocast's state back afterwards. The list then names the parts that needed it."""
    before, deterministic = _state(device), torch.are_deterministic_algorithms_enabled()
    leaked: list[str] = []
    try:
        yield leaked
    finally:
        _wait_for_kernels()
        after = _state(device)
        leaked += [key for key in before if before[key] != after[key]]
        set_autocast_state(device, before["enabled"], before["dtype"])
        torch.set_autocast_cache_enabled(before["cache_enabled"])
        for _ in range(after["nesting"], before["nesting"]):
            torch.autocast_increment_nesting()
        for _ in range(before["nesting"], after["nesting"]):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        torch.set_grad_enabled(True)
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)


def _wait_for_kernels() -> None:
    """CUDA reports a failed kernel at some later call, and at every call from then on."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise KernelFailure(_first_line(error)) from error


def observe(trial: SweepTrial, tried: bool) -> Observed:
    outcome = Observed()
    if trial.transform.compiles:
        forget_compiled_code()
    with restoring(trial.device) as outcome.leaked, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome.tensors = execute(source.parts(trial)).run(tried, trial.amp, trial.dtypes)
        except Exception as error:
            outcome.refusal = _refusal(error)
    outcome.warnings = [_first_line(each.message) for each in caught]
    return outcome


def _first_line(value: object) -> str:
    return str(value).strip().partition("\n")[0]


def _refusal(error: BaseException) -> Refusal:
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    cause = error
    # Dynamo wraps what a backend raised, and hides it from the chain of causes.
    while inner := getattr(cause, "inner_exception", None) or cause.__cause__:
        cause = inner
    # Dynamo adds a heading of its own, even to an error without a message.
    message = _first_line(cause).removeprefix("from user code:")
    if message.endswith("TorchScript interpreter."):  # a heading too, and the error comes last
        message = str(cause).strip().splitlines()[-1].removeprefix("RuntimeError: ")
    quote = grouping.quote(message) or type(cause).__name__
    message = message or f"{type(cause).__name__} in {functions[-1]}"
    return Refusal(message, "backward" in functions, quote)


def _in_fp32(sample: Sample, device: str, training: bool = True) -> SweepTrial:
    return SweepTrial(sample, EAGER, device, None, (torch.float32,) * sample.floats, training)


def works_in_fp32(sample: Sample) -> bool:
    outcome = observe(_in_fp32(sample, "cpu"), tried=False)
    return not outcome.refusal and bool(outcome.tensors[0])


@dataclass(frozen=True)
class Footprint:
    called: frozenset[str] = frozenset()  # the ops that the sample calls itself
    reached: frozenset[str] = frozenset()
    random: bool = False
    weighted: bool = False


@functools.lru_cache(maxsize=32)
def footprint(sample: Sample, device: str, training: bool = True) -> Footprint:
    """Of the forward pass in fp32; empty if that fails."""
    trial = _in_fp32(sample, device, training)
    random_state = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    with restoring(device), contextlib.suppress(Exception):
        net, inputs = execute(source.parts(trial)).build(trial.dtypes)
        forward = net.plain if sample.plain else net.train(training)
        before = random_state()
        torch.set_grad_enabled(training)
        called, reached = ops_of(lambda: forward(*inputs))
        random = not torch.equal(before, random_state())
        return Footprint(called, reached, random, bool(list(net.parameters())))
    return Footprint()


def autocast_acts(sample: Sample, device: str, rules: str = "") -> bool:
    """Whether it reaches an op that has a rule for its device, or for the device `rules`."""
    return bool(footprint(sample, device).reached & _ruled_ops(rules or device))
