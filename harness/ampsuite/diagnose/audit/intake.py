"""Refuses what cannot be audited, and runs the fp32 twin of each batch."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ampsuite.diagnose.audit import judging
from ampsuite.diagnose.audit.passes import Loss, Rig, describe
from ampsuite.diagnose.audit.places import innermost_outside_torch
from ampsuite.diagnose.audit.trials import Twinned
from ampsuite.diagnose.audit.watching import SeenPass
from ampsuite.errors import UserError

TWIN_PASSES = 2
_REPEATS_WITHIN = 1e-3  # a GPU's atomic sums differ from run to run
_NOT_16_BITS = "so 16 bits are not the cause"


def checked_losses(loss: Any) -> list[Loss]:
    losses = list(loss) if isinstance(loss, list | tuple) else [loss]
    if not losses or not all(map(callable, losses)):
        given = type(losses[0] if losses else loss).__name__
        raise UserError(
            "loss must be a function that runs the model on a batch, such as "
            f"`lambda: model(**batch).loss`, or a list of such functions; got {given}"
        )
    for each in losses:
        try:
            inspect.signature(each).bind()
        except TypeError as error:
            raise UserError(f"loss() is called with no arguments, and is {error}") from None
        except ValueError:  # built in, with no signature to look at
            continue
    return losses


def device_of(model: Any) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UserError(f"the model must be a torch.nn.Module; got {type(model).__name__}")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise UserError("the model has lazy modules with no weights yet: run it once first")
    devices = sorted({each.device for each in tensors}, key=lambda each: each.type != "cuda")
    if odd := [each for each in devices if each.type not in ("cpu", "cuda")]:
        raise UserError(f"the model is on {odd[0]}; the audit runs on a CPU or a CUDA card")
    return devices[0] if devices else torch.device("cpu")


def check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"the optimizer must be one of torch's; got {type(optimizer).__name__}")
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if stepped.isdisjoint(map(id, model.parameters())):
        raise UserError("the optimizer holds none of the model's weights")


def twinned(rig: Rig, loss: Loss, with_gradients: Callable[[], None]) -> Twinned:
    reference = _twin(rig, loss, lambda: None)
    if not reference.modules and not reference.gradients:
        raise UserError("loss() does not run the model that was given with it")
    if reference.loss is None and not reference.outputs:
        raise UserError("neither loss() nor the model returns a floating-point tensor")
    _check_finite(reference)
    again = _twin(rig, loss, with_gradients)
    errors = judging.loss_error(again, reference), judging.output_error(again, reference)
    if any((error or 0) > _REPEATS_WITHIN for error in errors):
        raise UserError(
            "loss() gives another result each time, even from the same random state. Take the "
            "batch outside it; for several batches, give a list with a function for each."
        )
    return Twinned(loss, reference)


def _twin(rig: Rig, loss: Loss, with_gradients: Callable[[], None]) -> SeenPass:
    try:
        return rig.twin(loss, with_gradients=with_gradients)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        place = innermost_outside_torch(None, error)
        at = f" at {place}" if place.line else ""
        raise UserError(f"loss() fails in fp32{at}: {describe(error)}") from error


def _check_finite(reference: SeenPass) -> None:
    if not math.isfinite(reference.loss or 0):
        broken = [name for (name, _), each in reference.layers.items() if each.nonfinite]
        since = f", from {broken[0] or 'the model'} on" if broken else ""
        raise UserError(f"the loss is already {reference.loss} in fp32{since}, {_NOT_16_BITS}")
    if broken := [name for name, each in reference.gradients.items() if each.nonfinite]:
        raise UserError(f"the gradient of {broken[-1]} is not finite in fp32, {_NOT_16_BITS}")
    if reference.loss is None and all(
        each.nonfinite == math.prod(each.shape) for each in reference.outputs
    ):
        raise UserError(f"no output is finite in fp32, {_NOT_16_BITS}")
