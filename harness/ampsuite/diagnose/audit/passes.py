"""Runs the user's loss once, forward and backward: as the fp32 twin, or in 16 bits under a plan."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ampsuite.compat import watchpoints
from ampsuite.compat.dispatch import KernelMode
from ampsuite.compat.state import true_fp32
from ampsuite.compat.tensors import leaves_behind, measurable
from ampsuite.diagnose.audit import sketches
from ampsuite.diagnose.audit.hardware import Machinery
from ampsuite.diagnose.audit.keeping import weights_in_16_bits
from ampsuite.diagnose.audit.places import innermost_outside_torch
from ampsuite.diagnose.audit.results import Fp32Plan
from ampsuite.diagnose.audit.sketches import FINE, numbers_in, sketch
from ampsuite.diagnose.audit.untouched import Keepsake
from ampsuite.diagnose.audit.watching import SeenPass, Watch, aside

Loss = Callable[[], Any]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A loss that is itself in fp16 receives the scale as its gradient.
_HIGHEST_SCALE_OF_AN_FP16_LOSS = 2.0**15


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
class Rig:
    """A model, and the means to run it without leaving a trace."""

    model: nn.Module
    machinery: Machinery
    state: Keepsake
    on_pass: Callable[[], None]

    @contextlib.contextmanager
    def prepared(self, precision: str, plan: Fp32Plan) -> Iterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.state.restored())
            undo.enter_context(watchpoints.without_autocast())
            undo.enter_context(torch.enable_grad())
            if precision == "fp32":
                for tensor in weights_in_16_bits(self.model):
                    tensor.data = tensor.data.float()
            undo.enter_context(plan.apply(self.model))
            yield undo

    def autocast(self, precision: str) -> torch.autocast:
        dtype = DTYPES.get(precision)
        return torch.autocast(self.machinery.kind, dtype=dtype, enabled=dtype is not None)

    def backward(self, value: torch.Tensor, scale: float) -> None:
        self.state.set_gradients_aside(leaves_behind([value]))
        (value.float() * scale).backward()

    def twin(
        self,
        loss: Loss,
        shaken_like: str | None = None,
        with_gradients: Callable[[], None] = lambda: None,
    ) -> SeenPass:
        """`shaken_like` moves each weight at random, as far as rounding to that precision can."""
        watch = Watch(self.state, is_twin=True, on_gpu=self.machinery.is_gpu, widens=False)
        with self.prepared("fp32", Fp32Plan()) as undo, true_fp32():
            if shaken_like:
                _shake(self.model.parameters(), DTYPES[shaken_like], seed=0)
            self._watched(watch, loss, "fp32", undo, lambda seen: True)
            for name, gradient in self._gradients():
                watch.seen.weight_exponents[name] = sketches.exponents(gradient)
            if watch.seen.gradients:
                with_gradients()
        return watch.seen

    def redrawn(self, loss: Loss, seed: int, shaken_like: str | None = None) -> Loss:
        """With other dropout masks and, if the fp32 weights are shaken, other rounding errors."""
        shaken = self._shaken(loss, 1 + seed, shaken_like) if shaken_like else loss

        def again() -> Any:
            torch.default_generator.manual_seed(torch.initial_seed() % 2**32 + 1 + seed)
            return shaken()

        return again

    def rounded_anew(self, loss: Loss, seed: int, precision: str) -> Loss:
        """Shaken too little to need another twin, and enough to redraw the activations' errors."""
        return self._shaken(loss, 1 + seed, precision, roundings=1 / 8)

    def _shaken(self, loss: Loss, seed: int, precision: str, roundings: float = 1) -> Loss:
        wide = [each for each in self.model.parameters() if each.dtype is torch.float32]

        def again() -> Any:
            with aside():
                _shake(wide, DTYPES[precision], seed, roundings)
            return loss()

        return again

    def in_16_bits(
        self,
        loss: Loss,
        precision: str,
        plan: Fp32Plan,
        scale: float,
        goes_on: Callable[[SeenPass], bool],
    ) -> SeenPass:
        """`goes_on` sees the forward pass, and says whether backward is worth running."""
        widens = self.machinery.lacks(precision)
        watch = Watch(self.state, is_twin=False, on_gpu=self.machinery.is_gpu, widens=widens)
        watch.seen.scale = scale
        with self.prepared(precision, plan) as undo:
            warnings.simplefilter("ignore")  # the twin has shown the model's own, once
            self._watched(watch, loss, precision, undo, goes_on)
        return watch.seen

    def _watched(
        self,
        watch: Watch,
        loss: Loss,
        precision: str,
        undo: contextlib.ExitStack,
        goes_on: Callable[[SeenPass], bool],
    ) -> None:
        seen = watch.seen
        self.on_pass()
        watch.where.follow(self.model, undo)
        try:
            with self.autocast(precision), KernelMode(watch.on_kernel):
                returned = loss()
            value = loss_in(returned)
            if value is None:
                seen.outputs += [sketch(each, FINE) for each in numbers_in(returned)]
                return
            del returned
            seen.loss, seen.loss_terms = float(value.detach()), watch.terms.of(value.detach())
            if not (value.requires_grad and goes_on(seen)):
                return
            if value.dtype is torch.float16:
                seen.scale = min(seen.scale, _HIGHEST_SCALE_OF_AN_FP16_LOSS)
            watch.in_backward = True
            with KernelMode(watch.on_kernel):
                self.backward(value, seen.scale)
        except Exception as error:
            if precision == "fp32" or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
                raise
            seen.error = describe(error)
            seen.error_at = innermost_outside_torch(watch.where.failed_in, error)
            return
        seen.gradients = {name: sketch(each, FINE, seen.scale) for name, each in self._gradients()}

    def _gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in self.model.named_parameters():
            gradient = weight.grad
            if gradient is not None and gradient.is_sparse:
                gradient = gradient.coalesce().values()
            if gradient is not None and gradient.is_complex():
                gradient = torch.view_as_real(gradient.resolve_conj())
            if measurable(gradient):
                yield name, gradient


def _shake(
    weights: Iterable[torch.Tensor], dtype: torch.dtype, seed: int, roundings: float = 1
) -> None:
    generator = torch.Generator().manual_seed(seed)
    reach = roundings * torch.finfo(dtype).eps / 2
    for weight in filter(measurable, weights):
        factors = torch.empty_like(weight.data, device="cpu")
        factors.uniform_(1 - reach, 1 + reach, generator=generator)
        weight.data = factors.to(weight.device).mul_(weight.data)
