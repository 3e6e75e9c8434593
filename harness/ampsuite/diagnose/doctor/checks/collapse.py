"""A scale that keeps falling, and the node of the backward pass that makes it fall."""

import math
import weakref
from typing import Any, NamedTuple

from ampsuite.causes.numbers import has_collapsed
from ampsuite.compat import tensors, watchpoints
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import (
    Backward,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.sites import Site

_NOT_A_CAUSE = ("scale-collapse", "scheduler-on-skipped-step")


class BadNode(NamedTuple):
    name: str
    site: Site | None
    largest_input: float
    at_any_scale: bool


class Collapse(Check):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._streaks: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._streak = 0  # steps skipped in a row
        self._began = 0
        self._began_at: float | None = None
        self._scale = 1.0
        self._first_bad: BadNode | None = None

    def on_step_settled(self, step: StepAttempt) -> None:
        if step.scale is None:
            return
        streak = self._streaks.get(step.optimizer, 0) + 1 if step.skipped else 0
        self._streaks[step.optimizer] = streak
        self._streak = max(self._streaks.values())
        if self._streak == 1:
            self._began, self._began_at = step.number, step.scale.value

    def on_backward_begins(self, backward: Backward) -> None:
        """After several skips in a row, looks at what every node of the graph returns."""
        self._first_bad = None
        if not 4 <= self._streak <= 40 or backward.scale is None or not self.run.budget.suspicious:
            return
        if not math.isfinite(backward.loss or 0) or self._has_known_cause():
            return
        made_at = {getattr(op.output, "grad_fn", None): op.site for op in self.run.trail.ops}
        for node in tensors.nodes_behind(backward.roots):
            if not hasattr(node, "variable"):
                custom = watchpoints.custom_function(node)
                site = sites.of_function(custom.backward) if custom else made_at.get(node)
                node.register_hook(self._hook(node.name(), site))

    def _hook(self, name: str, site: Site | None) -> Any:
        def look(outputs: Any, inputs: Any) -> None:
            bad = [] if self._first_bad else list(filter(tensors.nonfinite, outputs))
            if bad:
                size = max(map(tensors.largest, filter(tensors.measurable, inputs)), default=0.0)
                # An overflow makes inf, and needs large inputs to do so.
                singular = size < 1 or not any(each.isinf().any() for each in bad)
                inherited = any(map(tensors.nonfinite, inputs))
                self._first_bad = BadNode(name, site, size, singular and not inherited)

        return lambda outputs, inputs: self.run.guard.call(look, outputs, inputs)

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        node = self._first_bad
        if node is not None and node.at_any_scale:
            self.run.report(
                "nonfinite-gradient",
                node.site or backward.site,
                f"The loss is finite, but `{node.name}` turns gradients no larger than "
                f"{node.largest_input:.2g} into non-finite ones, however far the scale falls.",
                step=self._began,
                holds=lambda: self._streak >= 8 or self._has_collapsed(),
            )

    def _has_collapsed(self) -> bool:
        lowest = self.run.seen.lowest_scale
        has_ever = lowest is not None and has_collapsed(lowest, is_falling=False)
        return has_ever or has_collapsed(self._scale, is_falling=self._streak >= 5)

    def _has_known_cause(self) -> bool:
        recurring = (each for each in self.run.findings() if each.count >= 4)
        return any(each.cause not in _NOT_A_CAUSE for each in recurring)

    def on_scale_updated(self, scaler: WatchedScaler, old: Scale, new: Scale) -> None:
        if new.value is None or old.value is None:
            return
        self._scale = new.value
        if new.value >= old.value or scaler.last_update is None:
            return
        is_consequence = self._streak >= 5 and self._has_known_cause()
        if not (is_consequence or self._has_collapsed()):
            return
        evidence = f"The scale fell from {self._began_at or old.value:g} to {new.value:g}"
        if self._streak > 1:
            evidence += f" as {self._streak} steps in a row were skipped, from step {self._began}"
        sighting = self.run.report(
            "scale-collapse",
            scaler.last_update,
            f"{evidence}.",
            holds=lambda: is_consequence or self._has_collapsed(),
            latest=True,
        )
        if sighting is not None and new.value > 1e-30:  # a cause that is found later still leads
            sighting.order = self.run.tick()
