"""Scaled gradients that the script subtracts from its weights itself."""

import itertools

import torch

from ampsuite.compat.tensors import tensors_in
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Backward, Optimizer, Scale, StepAttempt
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op

_PASS_THROUGH = {"data", "detach", "clone", "to", "float", "view", "view_as", "reshape", "getitem"}
_LOOKS_A_STEP = 4
_RECENT_OPS = 64


class ByHand(Check):
    OPS = frozenset({"add", "sub", "grad", "div", "mul"})

    _scale: Scale | None = None  # of the last backward pass
    _unscaled = False  # whether the optimizers' gradients are; no scaler unscales any others
    _returned = False
    _touched = False
    _looks = 0
    _divided = False

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        self._divided = self._unscaled = False
        self._scale, self._returned = backward.scale, backward.returns_gradients
        self._looks, self._touched = 0, backward.returns_gradients

    def on_step_begins(self, step: StepAttempt) -> None:
        self.on_unscale_begins(step.optimizer)

    def on_unscale_begins(self, optimizer: Optimizer) -> None:
        self._unscaled, self._touched = True, False

    def on_op(self, op: Op) -> None:
        scale = self._scale
        if scale is None or not scale.value:
            return
        self._touched |= op.name == "grad"
        if op.name in ("div", "mul") and self._touched and len(op.args) > 1:
            constant = self._number(op.args[1]) or 1.0
            divisor = constant if op.name == "div" else 1 / constant
            self._divided |= divisor >= scale.value * 0.99 and self._is_on_gradient(op)
        if op.name not in ("add", "sub") or not self._touched or self._looks >= _LOOKS_A_STEP:
            return
        weights, change = (next(tensors_in(each), None) for each in (*op.args, None, None)[:2])
        if weights is None or change is None or weights.shape != change.shape or op.forward:
            return
        sign = (-1 if op.name == "sub" else 1) * op.kwargs.get("alpha", 1)
        if op.name == "add" and sign > 0 and not (op.in_place or weights.requires_grad):
            return
        self._looks += 1
        lineage = Lineage(list(self.run.trail.ops)[-_RECENT_OPS:])
        factor = self._factor(lineage, change, op, depth=6)
        if factor is None or self._factor(lineage, weights, op, depth=3) is not None:
            return
        rate = -float(sign) * factor
        # A script that divides by the scale leaves an ordinary learning rate here.
        if rate * scale.value > (10 if scale.read_by_script else 1):
            self.run.report(
                "scaler-bypassed",
                op.site,
                f"This update applies gradients that are still multiplied by {scale.value:g}, so "
                f"a learning rate of {rate:.3g} acts as {rate * scale.value:.3g}.",
            )

    def _is_on_gradient(self, op: Op) -> bool:
        """As in `p.grad /= scale` and `p.grad = p.grad / scale`, but not in `loss / scale`."""
        recent = itertools.islice(reversed(self.run.trail.ops), _RECENT_OPS)
        return op.in_place or any(
            each.name in ("grad", "data") and each.output is op.args[0] for each in recent
        )

    def _factor(self, lineage: Lineage, tensor: torch.Tensor, user: Op, depth: int) -> float | None:
        """By how much the tensor multiplies a scaled gradient; None if it is not one."""
        returned = self.run.trail.returned.get(id(tensor))
        op = lineage.maker(tensor, user)
        if op is None or depth == 0:
            return 1.0 if returned and returned[1].scale and not self._unscaled else None
        if op.name == "grad":
            slot = self.run.ledger.slots.get(id(op.args[0]))
            # With no optimizer there is no ledger, and an earlier pass may have unscaled them.
            edited = (self._unscaled or slot.history.edit) if slot else self._divided
            return None if edited or self._returned else 1.0
        operands = list(tensors_in(op.args))
        factors = [self._factor(lineage, each, op, depth - 1) for each in operands]
        index = next((i for i, factor in enumerate(factors) if factor is not None), None)
        if index is None:
            return None
        factor = factors[index] or 0.0
        if op.name in _PASS_THROUGH or op.name == "add":
            return factor * (op.kwargs.get("alpha", 1) if index else 1)
        if op.name == "neg":
            return -factor
        others = [each for each in op.args if each is not operands[index]]
        constant = self._number(others[0]) if len(others) == 1 else None
        if constant and op.name == "mul":
            return factor * constant
        return factor / constant if constant and op.name == "div" and index == 0 else None

    def _number(self, value: object) -> float | None:
        if isinstance(value, torch.Tensor):
            is_real_scalar = value.numel() == 1 and not value.is_complex()
            readable = is_real_scalar and self.run.readback.is_free(value)
            return float(value.detach()) if readable else None
        return float(value) if isinstance(value, (int, float)) else None
