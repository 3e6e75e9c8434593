"""Which of an optimizer's updates would round away, were the weights themselves in 16 bits."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ampsuite.compat.dispatch import without_step_hooks
from ampsuite.diagnose.audit.passes import DTYPES, describe
from ampsuite.diagnose.audit.results import LostUpdates
from ampsuite.diagnose.audit.sketches import relative
from ampsuite.errors import UserError


def lost_updates(
    model: nn.Module, optimizer: torch.optim.Optimizer, precisions: Iterable[str]
) -> dict[str, LostUpdates]:
    """Steps a copy of one weight at a time, and uses up the gradients."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    lost: dict[str, dict[str, int]] = {precision: {} for precision in precisions}
    moved = {}
    stepped = [
        (weight, group)
        for group in optimizer.param_groups
        for weight in group["params"]
        if id(weight) in names and weight.grad is not None and weight.is_floating_point()
    ]
    # The largest comes last, when the other gradients have been freed.
    for weight, group in sorted(stepped, key=lambda each: each[0].numel()):
        name, old = names[id(weight)], weight.detach()
        update = _stepped(optimizer, group, weight).sub_(old)
        moves = update != 0
        moved[name] = int(moves.count_nonzero())
        for precision, counts in lost.items():
            rounded = old.to(DTYPES[precision])
            stays = (rounded + update).to(rounded.dtype) == rounded
            counts[name] = int((stays & moves).count_nonzero())
    return {
        precision: LostUpdates(
            relative(sum(counts.values()), sum(moved.values())),
            {name: counts[name] / moved[name] for name in names.values() if moved.get(name)},
        )
        for precision, counts in lost.items()
    }


def _stepped(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], weight: torch.Tensor
) -> torch.Tensor:
    double = nn.Parameter(weight.detach().clone())
    double.grad, weight.grad = weight.grad, None
    state = {
        key: value.to(double.dtype, copy=True) if _is_moment(value) else copy.deepcopy(value)
        for key, value in optimizer.state.get(weight, {}).items()
    }
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(
        without_step_hooks(optimizer),
        param_groups=[{**group, "params": [double]}],
        state=collections.defaultdict(dict, {double: state}),
    )
    try:
        stand_in.step()
    except Exception as error:
        kind = type(optimizer).__name__
        raise UserError(f"{kind} cannot step one weight alone ({describe(error)})") from error
    return double.detach()


def _is_moment(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 0
