"""Tries a plan in one precision, on every batch, at a loss scale that a scaler would find."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ampsuite.diagnose.audit import judging
from ampsuite.diagnose.audit.passes import DTYPES, Loss, Rig
from ampsuite.diagnose.audit.results import LARGEST, Closeness, Fault, Fp32Plan
from ampsuite.diagnose.audit.watching import SeenPass

HIGHEST_EXPONENT = 60
_OTHER_DRAWS = 4
_MOST_ROUNDINGS = 8  # the batches count among them
_TOO_SMALL: tuple[Fault, ...] = ("lost-gradients", "gradients")  # what a higher scale may mend
_ERRORS = ("loss_error", "output_error", "gradient_error")


@dataclass(frozen=True)
class Twinned:
    loss: Loss
    reference: SeenPass


@dataclass(frozen=True)
class PlanRun:
    agreement: Closeness
    passes: list[SeenPass]  # one for each batch that ran
    worst: tuple[SeenPass, SeenPass]  # the first that failed, or else the first; and its twin

    @property
    def holds(self) -> bool:
        return self.agreement.fault is None

    @property
    def room(self) -> int:
        """How often the loss scale can be doubled before backward overflows."""
        peak = max(each.backward_peak for each in self.passes)
        return math.floor(math.log2(LARGEST["fp16"] / peak)) if peak else 0

    @property
    def exponent(self) -> int:
        return round(math.log2(self.agreement.loss_scale))


class PrecisionBench:
    def __init__(self, rig: Rig, batches: Sequence[Twinned], precision: str) -> None:
        self.rig, self.batches, self.precision = rig, list(batches), precision
        self._seeds = iter(range(_OTHER_DRAWS))
        self.passes = 0
        self._shaken: dict[int, SeenPass] = {}
        self.scales = precision == "fp16" and any(each.reference.gradients for each in batches)
        self._exponent = _exponent_from(batches) if self.scales else 0

    def attempt(self, plan: Fp32Plan, thorough: bool = False) -> PlanRun:
        """Unless `thorough`, it stops at the first fault. The scale is at least 1."""
        found = self.at_scale(plan, self._exponent, thorough)
        if not self.scales:
            return found
        if found.agreement.fault == "backward-overflow" and found.exponent > 0:
            found = self.at_scale(plan, 0, thorough)
        if found.agreement.fault in _TOO_SMALL and found.room > 2:
            higher = min(found.exponent + found.room - 1, HIGHEST_EXPONENT)
            retried = self.at_scale(plan, higher, thorough)
            found = found if retried.agreement.fault == "backward-overflow" else retried
        if found.holds:
            self._exponent = found.exponent
        return found

    def at_scale(self, plan: Fp32Plan, exponent: int, thorough: bool = False) -> PlanRun:
        self.passes += 1
        ran: list[tuple[Closeness, SeenPass, SeenPass]] = []
        for batch in self.batches:
            ran.append((*self._judged(batch, plan, 2.0**exponent, thorough), batch.reference))
            if ran[-1][0].fault and not thorough:
                break
        first, seen, reference = max(ran, key=lambda each: each[0].fault is not None)
        worst: dict[str, Any] = {
            key: max((e for each in ran if (e := getattr(each[0], key)) is not None), default=None)
            for key in _ERRORS
        }
        passes = [each[1] for each in ran]
        return PlanRun(dataclasses.replace(first, **worst), passes, (seen, reference))

    def add_a_draw_that_overflows(self, plan: Fp32Plan) -> bool:
        """Dropout may have hidden an overflow, by dropping the one unit that causes it."""
        first = self.batches[0]
        if self.rig.machinery.is_gpu or not first.reference.is_random:
            return False
        for seed in self._seeds:
            self.passes += 1
            loss = self.rig.redrawn(first.loss, seed)
            seen = self.rig.in_16_bits(loss, self.precision, plan, 1.0, lambda _: False)
            if judging.forward_fault(seen, first.reference) == "overflow" and self._add(loss):
                return True
        return False

    def add_a_rounding_that_misses(self, passes: int) -> bool:
        """A loss that rounding moves far may still come out close, by luck."""
        first = self.batches[0]
        for seed in range(min(passes, _MOST_ROUNDINGS - len(self.batches))):
            self.passes += 1
            loss = self.rig.rounded_anew(first.loss, seed, self.precision)
            seen = self.rig.in_16_bits(loss, self.precision, Fp32Plan(), 1.0, lambda _: False)
            if judging.forward_fault(seen, first.reference) == "loss" and self._add(loss):
                return True
        return False

    def add_other_roundings(self) -> None:
        """Any plan redraws the rounding errors after it, so on one draw it may hold by luck."""
        for seed in range(len(self.batches), 1 + _OTHER_DRAWS):
            self._add(self.rig.redrawn(self.batches[0].loss, seed, self.precision))

    def _add(self, loss: Loss) -> bool:
        self.passes += 1
        reference = self.rig.twin(loss)
        if not math.isfinite(reference.loss or 0) or judging.overflows_in_backward(reference):
            return False
        self.batches.append(Twinned(loss, reference))
        return True

    def _judged(
        self, batch: Twinned, plan: Fp32Plan, scale: float, thorough: bool
    ) -> tuple[Closeness, SeenPass]:
        def goes_on(seen: SeenPass) -> bool:
            fault = judging.forward_fault(seen, batch.reference)
            return fault is None or (thorough and fault != "overflow")

        seen = self.rig.in_16_bits(batch.loss, self.precision, plan, scale, goes_on)
        fault = judging.forward_fault(seen, batch.reference) or judging.backward_fault(
            seen, batch.reference, DTYPES[self.precision], self._shaken_twin(batch)
        )
        return judging.agreement(seen, batch.reference, fault), seen

    def _shaken_twin(self, batch: Twinned) -> Iterator[SeenPass]:
        if id(batch) not in self._shaken:
            self.passes += not self._shaken
            self._shaken[id(batch)] = self.rig.twin(batch.loss, shaken_like=self.precision)
        yield self._shaken[id(batch)]


def _exponent_from(batches: Sequence[Twinned]) -> int:
    """A scale that leaves the twin's largest gradient some room."""
    peak = max(
        each.peak
        for batch in batches
        for each in (*batch.reference.gradients.values(), *batch.reference.layer_gradients.values())
    )
    exponent = math.floor(math.log2(LARGEST["fp16"] / peak)) - 3 if peak else 0
    return min(max(exponent, 0), HIGHEST_EXPONENT)
