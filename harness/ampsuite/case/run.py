"""The one argument of every form: where it runs, in what precision, and what it reports."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ampsuite.common.gpus import GpuType
from ampsuite.compat import tolerances
from ampsuite.compat.api import grad_scaler

# A training form is a generator that yields its loss after each step.
Steps = Iterator[torch.Tensor]
Tracked = TypeVar("Tracked")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FIRST_SCALE = 1024.0
NOTHING_TRACKED = "the case function trains nothing that it passed to run.track()"


class SetupError(Exception):
    """The form could not be put to the test, so it shows nothing about torch."""


def closeness(dtype: torch.dtype) -> float:
    """The relative error allowed to three pieces of work in a row: forward, loss and backward."""
    return 3 * tolerances.tolerance(dtype)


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
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device, dtype=dtype or self.dtype, **options)

    def scaler(self, **options: Any) -> Any:
        """A GradScaler that starts low enough for no early step to overflow."""
        options = {"init_scale": FIRST_SCALE, "enabled": self.scaling, **options}
        self.last_scaler = grad_scaler(self.device, **options)
        if options["enabled"] and not self.last_scaler.is_enabled():
            raise SetupError(f"the GradScaler disabled itself on {self.device}")
        return self.last_scaler

    def drop_amp(self) -> None:
        """From here on, `autocast()` does nothing and `scaler()` is disabled."""
        self.dtype, self.scaling = torch.float32, False

    def batches(self, *columns: torch.Tensor, size: int = 32) -> Iterator[list[torch.Tensor]]:
        """One batch for each step, going round the data in order."""
        parts = [column.to(self.device).split(self.batch_size or size) for column in columns]
        rounds = itertools.cycle(zip(*parts, strict=True))
        return (list(batch) for batch in itertools.islice(rounds, self.steps))

    def track(self, trained: Tracked, *others: Any) -> Tracked:
        """Names the modules or tensors whose training is judged, from their present values."""
        is_new = [id(each) for each in (trained, *others)] != list(map(id, self.tracked))
        self.tracked = [trained, *others]
        if self.perturbation and is_new:
            self._perturb()
        self.last_weights = self.weights()
        return trained

    def _perturb(self) -> None:
        generator = torch.Generator().manual_seed(self.seed)  # the form's own draws stay the same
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
        """Exact unless a tolerance is given. Tensors must also agree in shape and dtype."""
        self.checks += 1
        try:
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as difference:
            raise AssertionError(f"{what}: {' '.join(str(difference).split())}") from None
        except TypeError:  # not numbers
            if actual != expected:
                raise AssertionError(f"{what}: got {actual!r}, expected {expected!r}") from None

    @contextlib.contextmanager
    def refuses(self, what: str, kind: type[Exception], text: str) -> Iterator[None]:
        self.checks += 1
        try:
            yield
        except kind as error:
            if not re.search(text, str(error)):
                raise
        else:
            raise AssertionError(f"{what}: expected {kind.__name__} ({text}), but nothing raised")

    def check_close(self, what: str, actual: Any, expected: Any) -> None:
        """Two lists of tensors agree as wholes, within what a 16-bit forward pass costs."""
        actual, expected = (
            torch.cat([tensor.detach().double().flatten() for tensor in tensors])
            for tensors in (actual, expected)
        )
        error = ((actual - expected).norm() / expected.norm()).item()
        self.check(f"{what}, relative error", error, 0.0, atol=closeness(self.dtype))
