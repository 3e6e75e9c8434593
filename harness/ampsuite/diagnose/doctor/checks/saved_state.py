"""Scaler and optimizer state that is lost, empty or inconsistent, mostly after a resume."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.checks.scaler_calls import shown
from ampsuite.diagnose.doctor.observe.events import Optimizer, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.sites import Site


@dataclass
class OptimizerHistory:
    """Which scalers an optimizer has had, and what was loaded into it."""

    scaler: WatchedScaler | None = None
    scalers: int = 0
    resumed_at: Site | None = None
    unfused_at: Site | None = None
    unset_momentum: tuple[Any, int, StepAttempt] | None = None


class SavedState(Check):
    """Follows scalers and fused optimizers across loads and replacements."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._histories: weakref.WeakKeyDictionary[Optimizer, OptimizerHistory] = (
            weakref.WeakKeyDictionary()
        )
        self._last_scaler: WatchedScaler | None = None
        self._nothing_to_restore = False
        self._first_after_resume: tuple[StepAttempt, Site] | None = None
        self._first_momentum: StepAttempt | None = None

    def install(self, spies: Spies) -> None:
        for owner in (torch, torch.serialization):
            spies.spy(owner, "load", self._load)

    def _load(self, *_: Any, **__: Any) -> Spying:
        saved = (yield).result
        if isinstance(saved, dict):
            states = [value for key, value in saved.items() if "scaler" in str(key).lower()]
            self._nothing_to_restore |= any(
                s is None or (isinstance(s, dict) and not s) for s in states
            )

    def _history(self, optimizer: Optimizer) -> OptimizerHistory:
        return self._histories.setdefault(optimizer, OptimizerHistory())

    def on_scaler_load_refused(self, state: Any, error: BaseException) -> None:
        if isinstance(state, dict) and not state:
            self.run.report(
                "empty-scaler-state",
                sites.here(),
                "The saved state has 0 entries, which is what a disabled scaler saves, and this "
                "scaler is enabled.",
                explains=error,
            )

    def on_optimizer_made(self, optimizer: Optimizer) -> None:
        if any(group.get("fused") and group.get("foreach") for group in optimizer.groups):
            self.run.report(
                "fused-flag-mismatch",
                optimizer.made_at or sites.here(),
                f"{optimizer.name} is given both `fused=True` and `foreach=True`, which name two "
                "different kernels.",
            )

    def on_optimizer_loaded(self, optimizer: Optimizer, state: Any, fused: list[Any]) -> None:
        history = self._history(optimizer)
        # Accelerate moves a new optimizer to its device by loading its own, empty state.
        if state.get("state") or sites.called_by_user():
            history.resumed_at = sites.here()
        if any(fused) and not all(group.get("fused") for group in optimizer.groups):
            history.unfused_at = sites.here()

    def on_step_begins(self, step: StepAttempt) -> None:
        history, scaler = self._history(step.optimizer), step.scaler
        if scaler is None:
            return
        if scaler is not history.scaler and scaler.made_at and not scaler.restored:
            self._check_fresh_scaler(step, scaler, history)
        history.scaler = self._last_scaler = scaler
        if watchpoints.unscales_in_kernel(step.optimizer.ref()):
            self._check_flags(step, history)
            self._check_momentum(step, history)

    def _check_fresh_scaler(
        self, step: StepAttempt, scaler: WatchedScaler, history: OptimizerHistory
    ) -> None:
        """A new scaler is a fault if the last had moved on, or if it overflows after a resume."""
        assert scaler.made_at is not None
        run = self.run
        if history.scaler is not None and scaler.steps == 0:
            history.scalers += 1
            old = history.scaler.scale
            if old.value != scaler.scale.value or (history.scalers >= 2 and not old.read_by_script):
                run.report(
                    "scaler-state-lost",
                    scaler.made_at,
                    f"{step.optimizer.name} goes on training with a new scaler, which starts at "
                    f"{shown(scaler.scale)} with no clean steps counted. The last one had reached "
                    f"{shown(old)} in {history.scaler.steps} steps.",
                )
        elif history.resumed_at is not None and scaler.steps == 0 and not self._nothing_to_restore:
            earlier = self._last_scaler
            if earlier is not None and earlier.scale.value != scaler.scale.value:
                self._report_resume(
                    step,
                    history.resumed_at,
                    f"the run had left it at {shown(earlier.scale)}",
                )
            elif earlier is None and not run.seen.steps_applied:
                self._first_after_resume = (step, history.resumed_at)

    def _report_resume(self, step: StepAttempt, site: Site, harm: str) -> None:
        self.run.report(
            "scaler-state-lost",
            site,
            f"{step.optimizer.name}'s state was restored, the scaler's not. The scale restarted "
            f"at {shown(step.scale)}, and {harm}.",
            step=step.number,
        )

    def on_step_settled(self, step: StepAttempt) -> None:
        if self._first_after_resume is not None:
            first, site = self._first_after_resume
            loss_is_finite = not self.run.has_found("nonfinite-input", "nonfinite-weights")
            if step.skipped and loss_is_finite:
                self._report_resume(first, site, f"step {step.number} overflowed and was skipped")
            if step.skipped or step.number > first.number + 2:
                self._first_after_resume = None
        history = self._history(step.optimizer)
        if history.unset_momentum and history.unset_momentum[2] is step and not step.skipped:
            history.unset_momentum = None

    def _check_flags(self, step: StepAttempt, history: OptimizerHistory) -> None:
        optimizer = step.optimizer
        groups = [group for group in optimizer.groups if "fused" in group]
        unfused = [group for group in groups if not group["fused"] or group.get("foreach")]
        kind: Any = type(optimizer.ref())
        if unfused and kind.step.__module__.startswith("torch."):
            how = "The loaded state overwrote `fused`: " if history.unfused_at else ""
            self.run.report(
                "fused-flag-mismatch",
                history.unfused_at or optimizer.group_added_at or optimizer.made_at or step.site,
                f"{how}{optimizer.name} tells the scaler that it unscales for itself, but "
                f"{len(unfused)} of its {len(groups)} groups run an unfused kernel, which cannot.",
            )

    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None:
        if self.run.has_found("fused-flag-mismatch"):
            self.run.explain(error)

    def on_update_refused(self, scaler: WatchedScaler, site: Site, error: Exception) -> None:
        if self.run.has_found("fused-flag-mismatch"):
            self.run.explain(error)

    def _check_momentum(self, step: StepAttempt, history: OptimizerHistory) -> None:
        """Fused SGD allocates its momentum in the first step, and a skip leaves it unwritten."""
        buffer = _momentum_buffer(step.optimizer)
        if history.unset_momentum is not None:
            left, version, skipped = history.unset_momentum
            history.unset_momentum = None
            if buffer is left() and watchpoints.version(buffer) == version:
                self.run.readback.then(lambda: self._report_momentum(skipped, buffer))
        uses_momentum = any(g.get("momentum") and g.get("fused") for g in step.optimizer.groups)
        self._first_momentum = step if uses_momentum and buffer is None else None

    def on_step_ends(self, step: StepAttempt) -> None:
        buffer = _momentum_buffer(step.optimizer) if step is self._first_momentum else None
        if buffer is not None:
            marks = (weakref.ref(buffer), watchpoints.version(buffer), step)
            self._history(step.optimizer).unset_momentum = marks

    def _report_momentum(self, step: StepAttempt, buffer: torch.Tensor) -> None:
        if step.skipped and (watchpoints.FUSED_MOMENTUM_IS_UNSET or bool(buffer.any())):
            self.run.report(
                "fused-momentum-uninitialised",
                step.optimizer.made_at or step.site,
                f"Fused {step.optimizer.name}'s first step overflowed at a scale of "
                f"{shown(step.scale)} and was skipped. Its momentum buffers were allocated but "
                "never written, and the next step takes whatever that memory held for momentum.",
                step=step.number,
            )


def _momentum_buffer(optimizer: Optimizer) -> Any:
    states = getattr(optimizer.ref(), "state", {}).values()
    buffers = (state.get("momentum_buffer") for state in states if isinstance(state, dict))
    return next(buffers, None)
