"""`Run`, the argument of every scenario: where it runs, in what precision, and what it reports.

The methods keep the harness's books, and leave the work itself to the plain functions below the
class. Stand-alone scripts copy those functions, so a script and the harness cannot disagree.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, TypeVar

import torch

from ampsuite.common.gpus import GpuType
from ampsuite.compat.api import grad_scaler
from ampsuite.compat.cuda import answering_as, on_fake_cuda
from ampsuite.compat.tolerances import tolerance

# A function that trains is a generator, which yields its loss after each step.
Steps = Iterator[torch.Tensor]
Tracked = TypeVar("Tracked")
FIRST_SCALE = 1024.0
NOTHING_TRACKED = "the case function trains nothing that it passed to run.track()"


class SetupError(Exception):
    """The scenario could not be put to the test, so it shows nothing about torch."""


@dataclass
class Run:
    device: str = "cpu"
    dtype: torch.dtype = torch.float16
    scaling: bool = True
    variant: str = ""
    steps: int = 32
    card: GpuType | None = None
    real_gpu: bool = False
    full_size: bool = False  # set for throughput on a GPU
    batch_size: int | None = None  # set for throughput

    emulated: bool = False
    checks: int = 0
    last_scaler: Any = None
    tracked: list[Any] = field(default_factory=list)
    last_weights: torch.Tensor | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    seed: int = 0
    precision: str = ""  # set where the scenario lists its `precisions`
    perturbation: float = 0.0  # the relative noise that `track` adds to the weights

    @property
    def timed(self) -> bool:
        """Whether this is a throughput run, which wants a model large enough to be worth timing."""
        return self.batch_size is not None

    @property
    def without_fp16(self) -> bool:
        """Whether the scenario runs in bf16 or fp32, which have fp32's range and no scaler."""
        return self.precision in ("bf16", "fp32")

    def autocast(self, dtype: torch.dtype | None = None, **options: Any) -> Any:
        return make_autocast(self, dtype, **options)

    def scaler(self, **options: Any) -> Any:
        self.last_scaler = make_scaler(self, **options)
        if options.get("enabled", self.scaling) and not self.last_scaler.is_enabled():
            raise SetupError(f"the GradScaler disabled itself on {self.device}")
        return self.last_scaler

    def batches(self, *columns: torch.Tensor, size: int = 32) -> Iterator[list[torch.Tensor]]:
        return make_batches(self, *columns, size=self.batch_size or size)

    def asking_about_gpu(self) -> contextlib.AbstractContextManager[None]:
        """Inside, torch.cuda describes the scenario's GPU, be it real or a profile."""
        if self.real_gpu or self.card is None:
            return contextlib.nullcontext()
        return answering_as(self.card.name, self.card.capability)

    def on_fake_cuda(self, function: Callable[..., Any], *tensors: torch.Tensor) -> torch.dtype:
        """Makes the call under CUDA's autocast with no GPU, and marks the result as emulated."""
        self.emulated = True
        return on_fake_cuda(function, *tensors)

    def track(self, trained: Tracked, *others: Any) -> Tracked:
        """Names the modules or tensors whose training is judged, from their present values."""
        is_new = [id(each) for each in (trained, *others)] != list(map(id, self.tracked))
        self.tracked = [trained, *others]
        if self.perturbation and is_new:
            self._perturb()
        self.last_weights = self.weights()
        return trained

    def _perturb(self) -> None:
        generator = torch.Generator().manual_seed(
            self.seed
        )  # the scenario's own draws stay the same
        for weight in filter(torch.is_floating_point, self.tracked_tensors()):
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            weight.data.mul_(1 + self.perturbation * noise)

    def tracked_tensors(self) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        for each in self.tracked:
            tensors += each.parameters() if isinstance(each, torch.nn.Module) else [each]
        return tensors

    def weights(self) -> torch.Tensor:
        tensors = [torch.zeros(0), *self.tracked_tensors()]
        return torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])

    def moved(self) -> bool:
        """Whether a tracked weight changed since the last call."""
        before, self.last_weights = self.last_weights, self.weights()
        if before is None:
            raise SetupError(NOTHING_TRACKED)
        return not torch.equal(before.nan_to_num(), self.last_weights.nan_to_num())

    def note(self, **measured: Any) -> None:
        for name, value in measured.items():
            self.notes[name] = value.item() if isinstance(value, torch.Tensor) else value

    def check(
        self, what: str, actual: Any, expected: Any, rtol: float = 0.0, atol: float = 0.0
    ) -> None:
        self.checks += 1
        check(what, actual, expected, rtol, atol)

    def check_close(self, what: str, actual: Any, expected: Any) -> None:
        self.checks += 1
        check_close(self, what, actual, expected)

    def refuses(self, what: str, kind: type[Exception], text: str) -> Any:
        self.checks += 1
        return refuses(what, kind, text)


def make_autocast(run: Run, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if run.dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(run.device, dtype=dtype or run.dtype, **options)


def make_scaler(run: Run, **options: Any) -> Any:
    """A GradScaler that starts low enough for no early step to overflow."""
    return grad_scaler(run.device, **{"init_scale": FIRST_SCALE, "enabled": run.scaling, **options})


def make_batches(run: Run, *columns: torch.Tensor, size: int = 32) -> Iterator[list[torch.Tensor]]:
    """One batch for each step, going round the data in order."""
    parts = [column.to(run.device).split(size) for column in columns]
    return map(list, islice(cycle(zip(*parts, strict=True)), run.steps))


def check(what: str, actual: Any, expected: Any, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Exact unless a tolerance is given. Tensors must also agree in shape and dtype."""
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as difference:
        raise AssertionError(f"{what}: {' '.join(str(difference).split())}") from None
    except TypeError:  # not numbers
        if actual != expected:
            raise AssertionError(f"{what}: got {actual!r}, expected {expected!r}") from None


def check_close(run: Run, what: str, actual: Any, expected: Any) -> None:
    """Two lists of tensors agree as wholes, within the rounding of forward, loss and backward."""
    actual, expected = (
        torch.cat([tensor.detach().double().flatten() for tensor in tensors])
        for tensors in (actual, expected)
    )
    error = ((actual - expected).norm() / expected.norm()).item()
    check(f"{what}, relative error", error, 0.0, atol=3 * tolerance(run.dtype))


@contextlib.contextmanager
def refuses(what: str, kind: type[Exception], text: str) -> Iterator[None]:
    """The block has to raise this kind of error, with text that matches the pattern."""
    try:
        yield
    except kind as error:
        if not re.search(text, str(error)):
            raise
    else:
        raise AssertionError(f"{what}: expected {kind.__name__} ({text}), but nothing raised")
