"""The common case in a few lines: a model, a batch and a loss."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ampsuite.case.needs import bf16, fp16
from ampsuite.case.run import Run, SetupError, Steps
from ampsuite.case.spec import Case, Control, Need, Workload
from ampsuite.compat.api import growth_counter

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def model_case(
    model: Callable[[], nn.Module],
    batch: Callable[[], Any],
    loss: Callable[[nn.Module, Any], torch.Tensor],
    *,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    steps: int = 12,
    tolerance: float = 0.05,
    needs: Sequence[Need] = (),
) -> Case:
    """A case that trains in fp16 and bf16 as in fp32, resumes exactly, and is timed.

    `model` and `batch` are called anew for each run, from the same seed, and moved to the device.
    """
    if isinstance(model, nn.Module) or not all(map(callable, (model, batch, loss, optimizer))):
        raise TypeError(
            "model_case takes functions that make the model, the batch and the optimizer"
        )
    task = _Task(model, batch, loss, optimizer)
    options: dict[str, Any] = {"steps": steps, "tolerance": tolerance}
    size = ("as given", 1)  # `_batch` says how large its batch is
    return Case(
        Control(
            "trains", task.trains, variants=["fp16", "bf16"], needs=[_has_the_dtype], **options
        ),
        Control("resumes", task.resumes, twin=task.uninterrupted, exact=True, **options),
        sources=["the team's own model"],
        needs=needs,
        workloads=[Workload(task.trains, tiny=size, full=size)],
    )


def save_and_load(checkpoint: dict[str, Any]) -> dict[str, Any]:
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()))


def _has_the_dtype(run: Run) -> str | None:
    return bf16(run) if run.variant == "bf16" else fp16(run)


@dataclass(frozen=True)
class _Task:
    model: Callable[[], nn.Module]
    batch: Callable[[], Any]
    loss: Callable[[nn.Module, Any], torch.Tensor]
    optimizer: MakeOptimizer

    def trains(self, run: Run) -> Steps:
        if run.variant == "bf16" and run.scaling:
            run.dtype, run.scaling = torch.bfloat16, False
        yield from self._steps(run, self._parts(run), self._batch(run), run.steps)

    def uninterrupted(self, run: Run) -> Steps:
        yield from self._in_two_parts(run, lambda parts: parts)

    def resumes(self, run: Run) -> Steps:
        def restored(parts: dict[str, Any]) -> dict[str, Any]:
            saved = save_and_load({name: part.state_dict() for name, part in parts.items()})
            fresh = self._parts(run)
            for name, part in fresh.items():
                part.load_state_dict(saved[name])
            return fresh

        yield from self._in_two_parts(run, restored)

    def _in_two_parts(self, run: Run, between: Callable[[dict[str, Any]], dict[str, Any]]) -> Steps:
        parts, batch = self._parts(run), self._batch(run)
        yield from self._steps(run, parts, batch, run.steps // 2)
        parts = between(parts)
        torch.manual_seed(
            run.seed
        )  # building a model draws random numbers, and the reference does not
        yield from self._steps(run, parts, batch, run.steps - run.steps // 2)
        run.note(growth_counter=growth_counter(parts["scaler"]))

    def _parts(self, run: Run) -> dict[str, Any]:
        model = self.model().to(run.device)
        if not run.timed:
            _drop_nothing(model)
        optimizer = self.optimizer([each for each in model.parameters() if each.requires_grad])
        return {"model": model, "optimizer": optimizer, "scaler": run.scaler()}

    def _batch(self, run: Run) -> Any:
        batch = self.batch()
        if run.timed:
            run.batch_size = _length(batch)
        return _moved(batch, run.device)

    def _steps(self, run: Run, parts: dict[str, Any], batch: Any, count: int) -> Steps:
        model, optimizer, scaler = run.track(parts["model"]), parts["optimizer"], parts["scaler"]
        for _ in range(count):
            optimizer.zero_grad(set_to_none=True)
            with run.autocast():
                loss = self.loss(model, batch)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise SetupError(
                    f"loss(model, batch) must give one number as a tensor: {loss!r:.60}"
                )
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield loss


def _drop_nothing(model: nn.Module) -> None:
    """A GPU draws other dropout masks in 16 bits than in fp32, which would part the two runs."""
    for module in model.modules():
        if isinstance(module, _DROPOUTS):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


def _moved(batch: Any, device: str) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {name: _moved(each, device) for name, each in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(_moved(each, device) for each in batch)
    return batch


def _length(batch: Any) -> int:
    """That of its first tensor, or 1 where it has none."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() else 1
    inside = batch.values() if isinstance(batch, Mapping) else batch
    return _length(next(iter(inside), None)) if isinstance(batch, Mapping | list | tuple) else 1
