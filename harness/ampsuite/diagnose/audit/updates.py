"""What an optimizer's step loses to rounding, where the weights themselves are in 16 bits."""

import collections
import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ampsuite.compat.dispatch import without_step_hooks
from ampsuite.compat.tensors import DTYPES, SIXTEEN_BIT
from ampsuite.diagnose.audit.passes import describe
from ampsuite.diagnose.audit.results import LostUpdates
from ampsuite.diagnose.audit.sketches import relative
from ampsuite.errors import UserError

ASSUMED_LR = 2e-5  # a usual rate for fine-tuning, which is how weights come to be loaded in 16 bits
# Another library's optimizer may save up what rounds away, as in Kahan summation.
_STEPS_OF_A_CUSTOM_OPTIMIZER = 32


@dataclass
class _Tally:
    moved: dict[str, int] = field(default_factory=dict)
    stuck: dict[str, int] = field(default_factory=dict)
    # Each weight's fall in the loss, to first order: minus the gradient times the update.
    gain: float = 0.0
    fp32_gain: float = 0.0

    def add(
        self, name: str, gradient: torch.Tensor, wanted: torch.Tensor, got: torch.Tensor
    ) -> None:
        moves = wanted != 0
        self.moved[name] = int(moves.count_nonzero())
        self.stuck[name] = int((moves & (got == 0)).count_nonzero())
        self.gain -= float((gradient * got).sum())
        self.fp32_gain -= float((gradient * wanted).sum())

    @property
    def progress_lost(self) -> float:
        if not math.isfinite(self.gain):
            return math.inf
        return max(0.0, 1 - self.gain / self.fp32_gain) if self.fp32_gain else 0.0


class UpdateCheck:
    """Takes a trial step on a copy of one weight at a time, so it needs little memory.

    Weights that are 16-bit take it in their own dtype. If there are none, the fp32 step is rounded,
    to show what casting the weights would cost.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._dtypes = {id(each): each.dtype for each in weights if each.dtype in SIXTEEN_BIT}
        self._assumed_lr = ASSUMED_LR if optimizer is None else None
        if optimizer is None and self._dtypes:
            optimizer = torch.optim.AdamW(weights, ASSUMED_LR)
        self._optimizer = optimizer
        self.found: dict[str, LostUpdates] = {}  # by precision
        self.steps_fp16_weights = False

    def run(self, precisions: Iterable[str]) -> None:
        """Needs the model in fp32, with its gradients. It uses those up."""
        if self._optimizer is None or self.found:
            return
        stepped = [
            (weight, group)
            for group in self._optimizer.param_groups
            for weight in group["params"]
            if id(weight) in self._names and weight.grad is not None and weight.is_floating_point()
        ]
        dtypes = {self._names[id(each)]: self._dtypes.get(id(each)) for each, _ in stepped}
        self.steps_fp16_weights = torch.float16 in dtypes.values()
        actual = any(dtypes.values())
        is_custom = not type(self._optimizer).__module__.startswith("torch.")
        steps = _STEPS_OF_A_CUSTOM_OPTIMIZER if actual and is_custom else 1
        tallies = {precision: _Tally() for precision in precisions}
        # The largest comes last, when the other gradients have been freed.
        for weight, group in sorted(stepped, key=lambda each: each[0].numel()):
            name = self._names[id(weight)]
            is_first_step = actual and not self._optimizer.state.get(weight)
            typical = {**group, **_typical_rate(group, is_first_step)}
            wanted = got = _update(self._optimizer, typical, weight, weight.dtype, steps)
            if dtype := dtypes[name]:
                got = _update(self._optimizer, typical, weight, dtype, steps)
            gradient, weight.grad = weight.grad.to_dense(), None
            for precision, tally in tallies.items():
                if not actual:
                    rounded = weight.detach().to(DTYPES[precision])
                    got = (rounded + wanted).to(rounded.dtype).float().sub_(rounded)
                tally.add(name, gradient, wanted, got)
        for precision, tally in tallies.items():
            moved = {name: tally.moved[name] for name in dtypes if tally.moved[name]}
            self.found[precision] = LostUpdates(
                share=relative(sum(tally.stuck.values()), sum(moved.values())),
                by_weight={name: tally.stuck[name] / count for name, count in moved.items()},
                progress_lost=tally.progress_lost,
                actual=actual,
                assumed_lr=self._assumed_lr,
            )


def _typical_rate(group: dict[str, Any], is_first_step: bool) -> dict[str, Any]:
    """The learning rate at which a trial step is as long as most steps of the run."""
    # During a warm-up the rate is near zero, so the schedule's own rate is the one to judge.
    rates = [group[key] for key in ("lr", "initial_lr", "max_lr") if group.get(key)]
    if not rates:
        return {}
    rate = max(rates)
    if is_first_step and {"betas", "eps"} <= group.keys():
        # Adam's first step moves every weight by the full rate. Later it averages noisy gradients.
        momentum = group["betas"][0]
        rate = rate * math.sqrt((1 - momentum) / (1 + momentum))
    return {"lr": rate}


def _update(
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    weight: Any,
    dtype: torch.dtype,
    steps: int,
) -> torch.Tensor:
    """How far a copy of the optimizer moves a copy of this weight that is held in `dtype`."""
    trial = nn.Parameter(weight.detach().to(dtype, copy=True))
    state = {
        key: _copied(value, to_fp32=dtype not in SIXTEEN_BIT)
        for key, value in optimizer.state.get(weight, {}).items()
    }
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(
        without_step_hooks(optimizer),
        param_groups=[{**group, "params": [trial]}],
        state=collections.defaultdict(dict, {trial: state}),
    )
    try:
        for _ in range(steps):
            trial.grad = weight.grad.to(dtype, copy=True)
            stand_in.step()
    except Exception as error:
        kind = type(optimizer).__name__
        raise UserError(f"{kind} cannot step one weight alone ({describe(error)})") from error
    return trial.detach().to(weight.dtype).sub_(weight.detach())


def _copied(value: Any, to_fp32: bool) -> Any:
    if to_fp32 and isinstance(value, torch.Tensor) and value.dtype in SIXTEEN_BIT:
        return value.float()
    return copy.deepcopy(value)
