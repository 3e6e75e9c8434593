"""Runs the user's loss once, forward and backward: in fp32, or in 16 bits under a plan."""

import contextlib
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ampsuite.compat import watchpoints
from ampsuite.compat.dispatch import KernelMode
from ampsuite.compat.state import true_fp32
from ampsuite.compat.tensors import (
    DTYPES,
    SIXTEEN_BIT,
    leaves_behind,
    measurable,
    nodes_behind,
)
from ampsuite.diagnose.audit import sketches
from ampsuite.diagnose.audit.hardware import DeviceInfo
from ampsuite.diagnose.audit.locations import code_line
from ampsuite.diagnose.audit.results import Fp32Plan
from ampsuite.diagnose.audit.snapshot import ModelSnapshot
from ampsuite.diagnose.audit.tracing import Trace, Tracer, untraced

Loss = Callable[[], Any]
# A loss that is itself in fp16 receives the scale as its gradient.
_HIGHEST_SCALE_OF_AN_FP16_LOSS = 2.0**15
# `perturbed` moves a weight as far as bf16 may round it, but no further than an optimizer step.
_SMALL_STEP = 1e-3
_MOST_RELATIVE_STEP = 2.0**-8


def loss_in(returned: Any) -> torch.Tensor | None:
    """The number itself, or one called `loss`, or the first of a tuple."""
    if isinstance(returned, numbers.Real):
        return torch.tensor(float(returned))
    if isinstance(returned, Mapping):
        found = returned.get("loss")
    else:
        found = getattr(returned, "loss", returned)
    if isinstance(found, tuple | list) and found:
        found = found[0]
    if isinstance(found, torch.Tensor) and found.is_floating_point() and found.numel() == 1:
        return found
    return None


def describe(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]


@dataclass(frozen=True)
class PassRunner:
    """Runs a model, and leaves it as it was."""

    model: nn.Module
    device: DeviceInfo
    snapshot: ModelSnapshot
    on_pass: Callable[[], None]

    def in_fp32(self, loss: Loss, with_gradients: Callable[[], None] = lambda: None) -> Trace:
        """`with_gradients` is called at the end, while the weights have their gradients."""
        tracer = Tracer(self.snapshot, self.device, "fp32")
        with self.prepared(loss, "fp32", Fp32Plan()) as undo, true_fp32():
            self._run(tracer, loss, undo)
            for name, gradient in self._gradients():
                tracer.trace.weight_exponents[name] = sketches.exponents(gradient)
            if tracer.trace.gradients:
                with_gradients()
        return tracer.trace

    def in_16_bits(
        self, loss: Loss, precision: str, plan: Fp32Plan, scale: float, backward: bool = True
    ) -> Trace:
        """An exception is a finding, so it goes into the trace."""
        tracer = Tracer(self.snapshot, self.device, precision)
        tracer.trace.scale = scale
        with self.prepared(loss, precision, plan) as undo:
            warnings.simplefilter("ignore")  # the reference has shown the model's own
            try:
                self._run(tracer, loss, undo, backward)
            except (MemoryError, torch.cuda.OutOfMemoryError):
                raise
            except Exception as error:
                tracer.trace.error = describe(error)
                tracer.trace.error_at = code_line(tracer.stack.failed_in, error)
        return tracer.trace

    @contextlib.contextmanager
    def prepared(
        self, loss: Loss, precision: str, plan: Fp32Plan
    ) -> Iterator[contextlib.ExitStack]:
        """The model under the plan, with fp32 weights for an fp32 pass. All is undone after."""
        self.on_pass()
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.snapshot.restored(loss))
            undo.enter_context(watchpoints.without_autocast())
            undo.enter_context(torch.enable_grad())
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                if precision == "fp32" and tensor.dtype in SIXTEEN_BIT:
                    tensor.data = tensor.data.float()
            undo.enter_context(plan.apply(self.model))
            yield undo

    def autocast(self, precision: str) -> torch.autocast:
        if precision == "fp32":
            return torch.autocast(self.device.kind, enabled=False)
        return torch.autocast(self.device.kind, dtype=DTYPES[precision])

    def backward(self, value: torch.Tensor, scale: float) -> None:
        self.snapshot.set_gradients_aside(leaves_behind([value]))
        (value.float() * scale).backward()

    def _run(
        self, tracer: Tracer, loss: Loss, undo: contextlib.ExitStack, backward: bool = True
    ) -> None:
        trace = tracer.trace
        tracer.follow(self.model, undo)
        with self.autocast(tracer.precision), KernelMode(tracer.on_kernel):
            returned = loss()
        value = loss_in(returned)
        if value is None:
            tracer.add_outputs(returned)
            return
        del returned
        trace.loss = float(value.detach())
        if not (backward and value.requires_grad and math.isfinite(trace.loss)):
            return
        if value.dtype is torch.float16:
            trace.scale = min(trace.scale, _HIGHEST_SCALE_OF_AN_FP16_LOSS)
        trace.ran_backward = True
        with KernelMode(tracer.on_kernel):
            self.backward(value, trace.scale)
        for name, gradient in self._gradients():
            trace.gradients[name] = sketches.sketch(gradient, sketches.FINE, trace.scale)

    def _gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in self.model.named_parameters():
            gradient = weight.grad
            if gradient is not None and gradient.is_sparse:
                gradient = gradient.coalesce().values()
            if gradient is not None and gradient.is_complex():
                gradient = torch.view_as_real(gradient.resolve_conj())
            if measurable(gradient):
                yield from _unfused(name, gradient)


def _unfused(name: str, gradient: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Splits what is shaped like a fused query, key and value projection into those three.

    The value's gradient is much the largest, and would hide an error in the other two.
    """
    if gradient.dim() != 2 or max(gradient.shape) != 3 * (width := min(gradient.shape)):
        yield name, gradient
        return
    by_rows = len(gradient) > width
    for index, part in enumerate(gradient.chunk(3, 0 if by_rows else 1)):
        yield f"{name}[{'' if by_rows else ':, '}{index * width}:{(index + 1) * width}]", part


# Variants of a loss. They are partials, so that the snapshot can see the user's function in them.


def reseeded(loss: Loss, seed: int) -> Loss:
    """With other dropout masks and other noise."""
    return functools.partial(_reseeded, loss, seed)


def _reseeded(loss: Loss, seed: int) -> Any:
    torch.default_generator.manual_seed(torch.initial_seed() % 2**32 + 1 + seed)
    return loss()


def perturbed(loss: Loss, model: nn.Module) -> Loss:
    """With the weights that train moved at random, as a step of training moves them."""
    return functools.partial(_perturbed, loss, model)


def _perturbed(loss: Loss, model: nn.Module) -> Any:
    generator = torch.Generator().manual_seed(0)
    with untraced():
        for weight in model.parameters():
            if weight.requires_grad and measurable(weight):
                step = weight.data.abs().mul_(_MOST_RELATIVE_STEP).clamp_(max=_SMALL_STEP)
                weight.data = step.mul_(_signs(step, generator)).add_(weight.data)
    return loss()


def with_random_signs(loss: Loss) -> Loss:
    """With the same value, but in backward each term of the loss counts with a random sign.

    The terms' common part then cancels. What is left is as large as the gradient's scatter between
    batches of this size, so one batch is enough to measure that.
    """
    return functools.partial(_with_random_signs, loss)


def _with_random_signs(loss: Loss) -> Any:
    returned = loss()
    for node in nodes_behind([loss_in(returned)]):
        node.register_hook(_flip_terms)
    return returned


def _flip_terms(to_inputs: Any, from_outputs: Any) -> Any:
    """Acts on a reduction: a node that turns a scalar's gradient into many."""
    if any(each is not None and each.numel() > 1 for each in from_outputs):
        return None
    with untraced():
        # One seed, so that two sums over the same examples give each example the same sign.
        return tuple(
            each * _signs(each, torch.Generator().manual_seed(0))
            if measurable(each) and each.numel() > 1
            else each
            for each in to_inputs
        )


def _signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return bits.mul_(2).sub_(1).to(like.device)
