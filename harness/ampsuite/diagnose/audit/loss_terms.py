"""What the kernels of a loss show about it: terms that cancel, and targets that 16 bits blur."""

from typing import Any

import torch

from ampsuite.compat.dispatch import CAST, KernelCall
from ampsuite.compat.tensors import SIXTEEN_BIT, measurable
from ampsuite.diagnose.audit.sketches import relative

_REGRESSIONS = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_SCALING = {"mul", "div", "neg", "clone", "detach", "view", "squeeze", CAST}
# Two critics' scores may nearly cancel. Two large scalars that do, as in E[x**2] - E[x]**2, are
# the very fault that is looked for.
_MOST_CANCELLED = 1.0


def _magnitude(scalar: Any) -> float:
    return abs(scalar.item() if isinstance(scalar, torch.Tensor) else scalar)


class TermSizes:
    """Follows what each scalar would have been had none of its terms cancelled."""

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[torch.Tensor, float]] = {}  # by address; the tensor holds it

    def of(self, value: Any) -> float:
        known = self._sizes.get(value.data_ptr()) if isinstance(value, torch.Tensor) else None
        return known[1] if known else _magnitude(value)

    def add(self, call: KernelCall, result: Any) -> None:
        if not measurable(result) or result.numel() != 1 or call.kernel.written:
            return
        name, first = call.kernel.name, call.given.get("self")
        if not measurable(first):
            return
        if name in ("sum", "mean") and first.numel() > 1:
            size = call.run(self=first.abs()).item()
        elif name in ("add", "sub"):
            other, weight = call.given["other"], abs(call.given.get("alpha", 1))
            cancelled = _magnitude(first) + weight * _magnitude(other) - _magnitude(result)
            size = self.of(first) + weight * self.of(other) - max(0, cancelled - _MOST_CANCELLED)
        elif name in _SCALING and first.numel() == 1:
            size = _magnitude(result) * relative(self.of(first), _magnitude(first))
        else:
            return
        self._sizes[result.data_ptr()] = result, size


def target_rounding(call: KernelCall, outside_the_model: bool) -> float:
    """Where 16-bit predictions meet wider targets: how near they can ever get, over the spread.

    A model that is not trained yet shows no error here, and still cannot learn the targets.
    """
    name = call.kernel.name
    if name not in _REGRESSIONS and not (name == "sub" and outside_the_model):
        return 0.0
    pair = [each for each in list(call.given.values())[:2] if measurable(each)]
    if len(pair) < 2 or pair[0].shape != pair[1].shape or pair[0].numel() < 8:
        return 0.0
    for predictions, targets in (pair, pair[::-1]):
        if targets.dtype in SIXTEEN_BIT or targets.requires_grad or not predictions.requires_grad:
            continue
        spread = float(targets.std())
        # Autocast has widened the predictions by now, so their values tell where they came from.
        for dtype in (torch.bfloat16, torch.float16):
            if spread > 0 and predictions.any() and predictions.to(dtype).eq(predictions).all():
                return float((targets.to(dtype) - targets).square().mean().sqrt()) / spread
    return 0.0
