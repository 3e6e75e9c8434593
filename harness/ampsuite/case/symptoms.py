"""Failures that many cases share.

Records and accepted-changes files match on these texts, so rewording one is a change of behaviour.
"""

import math
from collections.abc import Callable
from typing import Any

from ampsuite.case.spec import Raises, Symptom
from ampsuite.compat.api import UNSCALING_FUNCTION

NO_CHECKS_FOR_OPTIMIZER = Raises(
    AssertionError, "No inf checks were recorded for this optimizer", "step"
)
NO_CHECKS_BEFORE_UPDATE = Raises(
    AssertionError, "No inf checks were recorded prior to update", "update"
)
ALREADY_UNSCALED = Raises(RuntimeError, r"unscale_\(\) has already been called", "unscale_")
ALREADY_STEPPED = Raises(RuntimeError, r"step\(\) has already been called", "step")
FP16_GRADIENTS = Raises(ValueError, "Attempting to unscale FP16 gradients", UNSCALING_FUNCTION)

_UNFUSED_KERNEL = "_(single|multi)_tensor_adamw?"
UNFUSED_KERNEL_ASSERTS = {
    "2.0": Raises(AssertionError, "", _UNFUSED_KERNEL),
    "2.10": Raises(AssertionError, "Expected grad_scale and found_inf to be None", _UNFUSED_KERNEL),
}

MORE_STEPS_SKIPPED = Symptom(
    "steps are skipped anew, and the loss ends higher",
    lambda broken, fixed: (
        broken.skipped > fixed.skipped + 2 and broken.final_loss > fixed.final_loss
    ),
    in_scale=True,
)
RANKS_DRIFT = Symptom(
    "nothing raises, and the ranks' weights drift apart",
    lambda broken, _: (
        broken.peer is not None and broken.weights.dist(broken.peer.weights).item() > 0.01
    ),
    in_weights=True,
)
NO_WEIGHT_MOVES = Symptom(
    "nothing raises, and no weight ever moves",
    lambda broken, _: broken.applied == 0,
    in_weights=True,
)
WEIGHTS_RUINED = Symptom(
    "the weights become non-finite",
    lambda broken, _: not broken.weights.isfinite().all(),
    in_weights=True,
)
RUINED_AT_SCALE_ZERO = Symptom(
    "the scale reaches 0, and the next finite step makes the weights non-finite",
    lambda broken, _: 0 in broken.scales and not broken.weights.isfinite().all(),
    in_scale=True,
    in_weights=True,
)
SCALE_COLLAPSES = Symptom(
    "step after step is skipped, and the scale collapses",
    lambda broken, _: not any(broken.moved[-8:]) and broken.scales[-1] < max(broken.scales) / 128,
    in_scale=True,
)
DIVERGES = Symptom(
    "nothing raises, and the loss ends above where it began, or not finite",
    lambda broken, _: not broken.final_loss < broken.losses[0],
)
ZERO_LOSS = Symptom(
    "the loss is exactly 0 while the model is still wrong",
    lambda broken, fixed: broken.final_loss == 0 < fixed.final_loss,
)
NAN_LOSS = Symptom(
    "the loss is not finite, and stays so", lambda broken, _: math.isnan(broken.final_loss)
)


def mixed_dtypes(function: str) -> Raises:
    """The wording differs from kernel to kernel and from release to release."""
    return Raises(RuntimeError, "same dtype|expected scalar type|Expected .*dtype", function)


def loss_worse_by(factor: float) -> Symptom:
    return Symptom(
        f"nothing raises, and the loss ends over {factor:g} times the fixed version's",
        lambda broken, fixed: broken.finite and broken.final_loss > factor * fixed.final_loss,
    )


def noted(text: str, name: str, is_bad: Callable[[Any], bool]) -> Symptom:
    """The measurement `name` is bad in the broken version, and good in the fixed one."""
    return Symptom(
        text, lambda broken, fixed: is_bad(broken.notes[name]) and not is_bad(fixed.notes[name])
    )
