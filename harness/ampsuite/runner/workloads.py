"""A case's workloads, made ready to time: warmed up, and stepped in a steady stream."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ampsuite import case
from ampsuite.case import Run, Steps, needs
from ampsuite.case.run import NOTHING_TRACKED, SetupError
from ampsuite.common.paths import case_files, case_id
from ampsuite.compat.memory import peak_bytes, release_memory
from ampsuite.compat.shim import needs_shim
from ampsuite.compat.tensors import DTYPES
from ampsuite.runner.loading import in_its_project, load
from ampsuite.runner.observe import is_out_of_memory, prepared

_SETTLED_AFTER = 3  # applied steps in a row
_MAX_WARM_UP = 60
_WATCHED_ELEMENTS = 16


class Unmeasurable(Exception):
    """There is no honest figure to be had here, for the reason given."""


class Trainer:
    """Steps a workload without reading anything back from the device until it is asked to."""

    def __init__(self, run: Run, steps: Steps, size: str) -> None:
        self._run, self._steps, self.size = run, steps, size
        self._watched: list[torch.Tensor] = []  # views of a few elements of each trained tensor
        self._snapshots: list[torch.Tensor] = []
        self.peak_memory_bytes = 0
        self.step_seconds = 0.0  # of the last step of the warm-up

    @property
    def batch(self) -> int:
        return self._run.batch_size or 0

    def advance(self, count: int = 1) -> None:
        """Queues `count` steps, and waits for the device once."""
        for _ in range(count):
            next(self._steps)
            self._watched = self._watched or self._views()
            self._snapshots.append(torch.cat(self._watched))
        if self._run.device == "cuda":
            torch.cuda.synchronize()

    def skipped(self) -> int:
        """The steps since the last call that moved no weight, or left one non-finite."""
        seen, self._snapshots = torch.stack(self._snapshots), self._snapshots[-1:]
        applied = (seen[1:] != seen[:-1]).any(dim=1) & seen[1:].isfinite().all(dim=1)
        return int((~applied).sum())

    def is_finite(self) -> bool:
        return bool(torch.stack([each.isfinite().all() for each in self._trained()]).all())

    def _trained(self) -> list[torch.Tensor]:
        tensors = self._run.tracked_tensors()
        trained = [each for each in tensors if each.requires_grad] or tensors
        if not trained:
            raise SetupError(NOTHING_TRACKED)
        return [each.detach() for each in trained if each.device == trained[0].device]

    def _views(self) -> list[torch.Tensor]:
        return [t.as_strided([min(t.numel(), _WATCHED_ELEMENTS)], [1]) for t in self._trained()]

    def warm_up(self) -> None:
        """Steps until the loss scale has settled, since a skipped step is cheaper."""
        # From the first step, so that the model and the optimizer's state count too.
        self.peak_memory_bytes = peak_bytes(self._run.device, lambda: self.advance(2))
        in_a_row = 1 - self.skipped()
        for _ in range(_MAX_WARM_UP):
            started = time.perf_counter()
            self.advance()
            self.step_seconds = time.perf_counter() - started
            in_a_row = 0 if self.skipped() else in_a_row + 1
            if in_a_row == _SETTLED_AFTER:
                return
        raise Unmeasurable(f"steps were still being skipped after {_MAX_WARM_UP}")


@dataclass(frozen=True)
class Timeable:
    """A workload, with the case file that declares it."""

    path: Path
    spec: case.Workload

    @property
    def case(self) -> str:
        return case_id(self.path)

    @contextlib.contextmanager
    def start(self, device: str, precision: str) -> Iterator[Trainer]:
        """A warmed-up trainer, at the largest halving of the batch that fits in memory."""
        size, batch = self.spec.full if device == "cuda" else self.spec.tiny
        while batch:
            run = Run(device, DTYPES[precision], precision == "fp16", self.spec.variant)
            run.steps, run.full_size, run.batch_size = sys.maxsize, device == "cuda", batch
            self._require(run)
            release_memory()  # or what came before would count against this, and crowd it out
            with (
                in_its_project(self.path),
                prepared(run),
                contextlib.closing(self.spec.form(run)) as steps,  # type: ignore[type-var]
            ):
                trainer = Trainer(run, steps, size)
                if _fits(trainer):
                    yield trainer
                    return
            del trainer
            batch //= 2
        raise Unmeasurable(f"{size} does not fit in this device's memory")

    def _require(self, run: Run) -> None:
        if run.scaling and needs_shim(run.device):
            raise Unmeasurable("the scaler would be emulated")
        wanted = [*load(self.path).needs, *self.spec.needs]
        wanted += [needs.bf16] if run.dtype == torch.bfloat16 else []
        for reason in filter(None, (need(run) for need in wanted)):
            raise Unmeasurable(reason)


def _fits(trainer: Trainer) -> bool:
    try:
        trainer.warm_up()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def workloads(paths: Iterable[Path] | None = None) -> dict[str, Timeable]:
    """By name, such as "spectrogram-vit" or "fused-adam/foreach"."""
    return {
        "/".join(filter(None, (case_id(path), spec.variant))): Timeable(path, spec)
        for path in (case_files() if paths is None else paths)
        for spec in load(path).workloads
    }
