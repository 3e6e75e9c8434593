"""From what was observed and what was expected, to a verdict. Every verdict is decided here.

| Expected | The broken function fails as expected | It fails otherwise | It trains |
| --- | --- | --- | --- |
| A failure | `reproduced` | `changed` | `vanished` |
| `CORRECT` | | `regressed` | `absent` |

Whatever it does, the verdict is `fix-broken` if the fixed function does not train.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ampsuite.case import Outcome, Raises, Symptom
from ampsuite.case.trace import Failure, Trace
from ampsuite.results.records.schema import REFERENCE_DOES_NOT_LEARN, Verdict


@dataclass(frozen=True)
class Shortfall:
    """How a function fell short: by an exception, or by a symptom that is free of measurements."""

    message: str
    symptom: str = ""
    failure: Failure | None = None


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    message: str
    occurs: bool | None = None
    grounds: Shortfall | None = None


def raised(failure: Failure) -> Shortfall:
    return Shortfall(str(failure), failure=failure)


@dataclass(frozen=True)
class TrainingCriterion:
    """What a function has to reach to count as training."""

    reference: Trace
    tolerance: float
    exact: bool = False  # it has to repeat its reference: the same skips, scales, notes and weights
    equal_bits: bool = True  # a GPU's atomics sum in no fixed order, so it cannot promise these

    @property
    def learns(self) -> bool:
        return (
            not self.reference.failure
            and self.reference.final_loss < 0.95 * self.reference.first_loss
        )

    def share_used(self, trace: Trace) -> float:
        """The gap between the two final losses, as a share of the gap that is allowed."""
        progress = self.reference.first_loss - self.reference.final_loss
        gap, allowed = abs(trace.final_loss - self.reference.final_loss), self.tolerance * progress
        return gap / allowed if allowed > 0 else 0.0 if gap == 0 else math.inf

    def shortfall(self, trace: Trace) -> Shortfall | None:
        """The first reason why this run does not count as training, or None if it does."""
        reference, both = self.reference, f"{trace}; reference run: {self.reference}"
        if trace.failure:
            return raised(trace.failure)
        if not trace.finite:
            return Shortfall(str(trace), "its weights or buffers become non-finite")
        if trace.applied < max(1, len(trace.moved) / 2):
            return Shortfall(str(trace), "most of its steps move no weight")
        if not self.learns:
            symptom = REFERENCE_DOES_NOT_LEARN
            return Shortfall(f"{symptom} ({reference})", symptom, reference.failure)
        if not self.share_used(trace) <= 1:
            return Shortfall(both, "its loss ends away from the reference run's")
        if self.exact and not self._same_weights(trace):
            symptom = "its weights differ from the reference run's"
            gap = trace.weights - reference.weights
            return Shortfall(f"{symptom} by up to {gap.abs().max():.3g}", symptom)
        if self.exact and not self._same_state(trace):
            symptom = "its scaler's state differs from the reference run's"
            return Shortfall(f"{symptom}: {both}", symptom)
        if trace.peer is not None and not torch.allclose(trace.weights, trace.peer.weights):
            symptom = "the two ranks end with different weights"
            return Shortfall(symptom, symptom)
        return None

    def _same_weights(self, trace: Trace) -> bool:
        if self.equal_bits:
            return torch.equal(trace.weights, self.reference.weights)
        return (
            trace.weights.dist(self.reference.weights).item()
            <= self.tolerance * self.reference.travelled
        )

    def _same_state(self, trace: Trace) -> bool:
        reference = self.reference
        return (
            (trace.scales, trace.moved) == (reference.scales, reference.moved)
            and trace.notes.keys() == reference.notes.keys()
            and all(
                self._same_note(trace.notes[name], reference.notes[name])
                for name in reference.notes
            )
        )

    def _same_note(self, ours: Any, theirs: Any) -> bool:
        if self.equal_bits or not (isinstance(ours, float) and isinstance(theirs, float)):
            return bool(ours == theirs)
        return math.isclose(ours, theirs, rel_tol=self.tolerance)


def judge_tuning(criterion: TrainingCriterion, perturbed: Trace | None) -> Judgement | None:
    """An error if a team's case could not tell a fault of torch's from its own settings."""
    reference = criterion.reference
    name = "its reference run" if criterion.exact else "its fp32 reference"
    if reference.failure and criterion.exact:
        return None  # this reference runs under AMP too, so its failure may well be torch's
    if reference.failure:
        advice = f"{name} fails too, so fix that first: {reference.failure}"
        return Judgement("error", advice, grounds=raised(reference.failure))
    if not criterion.learns:
        rises = not reference.final_loss <= reference.first_loss
        change = "Lower the learning rate" if rises else "Raise the learning rate or `steps`"
        change += ", until the loss falls by 5%"
        if not reference.applied:
            change = "No weight moves: check the learning rate, and what the optimizer holds"
        advice = f"{name} does not learn ({reference}). {change}."
        return Judgement("error", advice, grounds=Shortfall(advice, REFERENCE_DOES_NOT_LEARN))
    if perturbed and not criterion.share_used(perturbed) <= 1:
        advice = (
            f"two fp32 runs whose first weights differ by a rounding error end further apart than "
            f"`tolerance` allows (loss {reference.final_loss:.3g} and {perturbed.final_loss:.3g}). "
            "Lower the learning rate or `steps`, or raise `tolerance`."
        )
        return Judgement("error", advice)
    return None


def judge_invariant(trace: Trace) -> Judgement:
    if trace.failure:
        return Judgement("regressed", str(trace.failure), True, raised(trace.failure))
    if trace.checks == 0:
        return Judgement("error", "the invariant made no check")
    return Judgement("absent", str(trace), False)


def judge_control(trace: Trace, criterion: TrainingCriterion) -> Judgement:
    if shortfall := criterion.shortfall(trace):
        return Judgement("regressed", shortfall.message, True, shortfall)
    return Judgement("absent", f"trains: {trace}", False)


def judge_scenario(
    expected: Outcome,
    known: list[Symptom],
    broken: Trace,
    fixed: Trace,
    criterion: TrainingCriterion,
) -> Judgement:
    """`known` are the symptoms of all releases, which a corrected release must not show."""
    if shortfall := criterion.shortfall(fixed):
        message = f"the fixed version does not train: {shortfall.message}"
        return Judgement("fix-broken", message, grounds=shortfall)
    shown = [] if broken.failure else [each for each in known if each.shows(broken, fixed)]
    seen = str(broken) if broken.failure else f"{broken}; fixed: {fixed}"
    seen = f"{shown[0]}: {seen}" if shown else seen
    grounds = Shortfall(seen, shown[0].text) if shown else criterion.shortfall(broken)

    if not isinstance(expected, Raises | Symptom):
        if grounds:
            return Judgement("regressed", seen, True, grounds)
        return Judgement("absent", f"trains: {broken}", False)
    if expected in shown or was_expected(expected, broken.failure):
        return Judgement("reproduced", seen, True, grounds)
    if grounds:
        return Judgement("changed", seen, True, grounds)
    return Judgement("vanished", f"the broken version trains: {broken}", False)


def was_expected(expected: Outcome, failure: Failure | None) -> bool:
    return isinstance(expected, Raises) and failure is not None and expected.matches(failure)
