"""Scaler calls that are missing, doubled or out of order."""

from ampsuite.compat.watchpoints import overflow_flags
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.observe.events import Call, Scale, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.ledger import Provenance
from ampsuite.diagnose.sites import Site


def times(scale: Scale | None) -> str:
    return f"{scale.value:g}" if scale and scale.value is not None else "the loss scale"


class CallOrder(Check):
    def on_step_begins(self, step: StepAttempt) -> None:
        # From a GPU, scales and sampled norms are still on their way.
        traced = self.run.tracing
        self.run.readback.then(lambda: self._judge(step, traced))
        last = step.optimizer.last_step
        if last and self._is_repeat(step, last):
            if step.scaler is None and any(each.unscaled_at for each in step.histories):
                self.run.report(
                    "scaler-bypassed",
                    step.site,
                    f"The scaler has dealt with these gradients, at {last.site}. This plain "
                    "step applies them once more, also when they have overflowed.",
                    step=last.step,
                )
            else:
                self._report_double_step(step, last)

    def _judge(self, step: StepAttempt, traced: bool) -> None:
        for history in step.histories:
            if not history.fresh:
                continue
            self._check_pile(step, history)
            if history.scaled:
                self._check_bypass(step, history, traced)
            if step.scaler is not None or history.unscaled_at:
                self._check_unscaling(step, history)

    def _check_pile(self, step: StepAttempt, history: Provenance) -> None:
        pile = history.pile
        if pile is not None and pile.norm != 0:
            self.run.report(
                "grads-not-cleared",
                pile.backward.site,
                f"This backward pass added to gradients that step {pile.used_in} had already "
                f"used (a sample of them still had norm {pile.norm:.3g}), and {step.optimizer.name}"
                " then stepped on the sum.",
                step=step.number,
            )

    def _check_bypass(self, step: StepAttempt, history: Provenance, traced: bool) -> None:
        scale = history.scale
        if scale is None or scale.value == 1:
            return
        if step.scaler is not None:
            early = step.scaler.unscaled.get(step.optimizer)
            if site := history.unscaled_at or (early.site if early else None):
                self.run.report(
                    "scaler-bypassed",
                    site,
                    f"`unscale_()` ran before the last backward pass, so that pass's gradients "
                    f"were applied while still multiplied by {times(scale)}.",
                    step=step.number,
                )
            return
        if history.edit and history.edit.kind in ("unscale", "unknown"):
            return
        if not traced and scale.read_by_script:  # it may have divided through `.data`, unseen
            return
        if step.closure:
            cause, how = "closure-unsupported", "The closure's gradients never pass the scaler"
        else:
            cause, how = "scaler-bypassed", f"{step.optimizer.name}.step() ran without the scaler"
        self.run.report(
            cause,
            step.site,
            f"{how}: they were applied while still multiplied by {times(scale)}, and unchecked "
            "for overflow.",
            step=step.number,
        )

    def _check_unscaling(
        self, step: StepAttempt, history: Provenance, error: Exception | None = None
    ) -> bool:
        scale = step.scale or history.scale
        if history.unscaled_again_at:
            self.run.report(
                "double-unscale",
                history.unscaled_again_at,
                f"These gradients had already been divided by {times(history.scale)} at "
                f"{history.unscaled_at}, and have not been cleared since.",
                step=step.number,
                explains=error,
            )
        elif history.edit and history.edit.kind == "unscale" and history.edit.site:
            self.run.report(
                "double-unscale",
                history.edit.site,
                f"{history.edit.evidence} The scaler then divided them again.",
                step=step.number,
            )
        elif history.unscaled_loss and (error or not scale or scale.value != 1):
            part = "a part of the loss that" if history.scale else "a loss that"
            self.run.report(
                "loss-not-scaled",
                history.unscaled_loss.site,
                f"Backward ran on {part} never passed `scaler.scale()`, yet the scaler at "
                f"{step.site} divides the gradients by {times(scale)}.",
                step=step.number,
                explains=error,
            )
        else:
            return False
        return True

    def _is_repeat(self, step: StepAttempt, last: Call) -> bool:
        """The same optimizer, on the gradients that it has just used, with no forward between."""
        stale = [each for each in step.histories if each.used_by is step.optimizer]
        if not stale or any(each.fresh for each in step.histories) or step.closure:
            return False
        return not self.run.models(since=last.serial)

    def _report_double_step(
        self, step: StepAttempt, last: Call, error: Exception | None = None
    ) -> None:
        sighting = self.run.report(
            "double-step",
            step.site,
            f"{step.optimizer.name} had already been stepped in this iteration, at {last.site}.",
            step=last.step,
            explains=error,
        )
        if sighting is not None:
            sighting.order = min(sighting.order, last.serial)

    def on_scaled_for_engine(self, scale: Scale, site: Site) -> None:
        self.run.report(
            "precision-settings-conflict",
            site,
            f"The script's scaler has multiplied this loss by {times(scale)}. DeepSpeed scales and "
            "steps for itself, and never divides by that.",
            remedy="Drop the `GradScaler`, and pass the plain loss to `engine.backward()`.",
        )

    def on_step_settled(self, step: StepAttempt) -> None:
        now = step.scale
        if step.skipped or now is None:
            return
        for history in step.histories:
            then = history.scale
            if not history.fresh or then is None or then.value is None or now.value is None:
                continue
            if then.value != now.value and then.owner == now.owner:
                self.run.report(
                    "update-mid-accumulation",
                    then.ended_at or step.site,
                    f"The scale went from {times(then)} to {times(now)} while "
                    f"{step.optimizer.name}'s gradients were still accumulating, so the earlier "
                    f"ones count {then.value / (now.value or 1):.3g} times as much as they should.",
                    step=step.number,
                )
            elif then.value != now.value and history.last:
                self.run.report(
                    "loss-not-scaled",
                    history.last.site,
                    f"The loss was multiplied by {times(then)} by one scaler, and the gradients "
                    f"divided by {times(now)} by another.",
                    step=step.number,
                )

    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None:
        assert step.scaler is not None
        stepped = step.scaler.stepped.get(step.optimizer)
        unscaled = step.scaler.unscaled.get(step.optimizer)
        needs_closure = isinstance(error, TypeError) and "closure" in str(error)
        if step.closure or needs_closure:
            self.run.report(
                "closure-unsupported",
                step.site,
                f"{step.optimizer.name} {'needs' if needs_closure else 'was given'} a closure, and "
                "an enabled scaler cannot unscale or check what a closure computes.",
                explains=error,
            )
        elif earlier := stepped or (unscaled if method == "unscale_" else None):
            self._explain_second_call(method, step, earlier, stepped is not None, error)
        elif not step.scaler.steps and not step.scaler.scale.used:
            any(self._check_unscaling(step, each, error) for each in step.histories)

    def _explain_second_call(
        self, method: str, step: StepAttempt, earlier: Call, was_step: bool, error: Exception
    ) -> None:
        fresh = [each for each in step.histories if each.fresh]
        if not was_step and any(self._check_twice(step, each, error) for each in fresh):
            return
        new_forward = bool(self.run.models(since=earlier.serial)) or not self.run.forwards
        new_gradients = any(each.last and each.last.serial > earlier.serial for each in fresh)
        same_gradients = any(each.pile and each.pile.norm != 0 for each in fresh)
        loops = step.site == earlier.site and new_forward
        if (new_gradients and new_forward and not same_gradients) or loops:
            self._report_missing_update(step, earlier, was_step, error)
        elif method == "step":
            self._report_double_step(step, earlier, error)
        elif new_gradients and new_forward:
            self._report_missing_update(step, earlier, was_step, error)
        else:
            self.run.report(
                "double-unscale",
                step.site,
                f"These gradients had already been unscaled at {earlier.site}.",
                explains=error,
            )

    def _check_twice(self, step: StepAttempt, history: Provenance, error: Exception) -> bool:
        return bool(history.unscaled_again_at) and self._check_unscaling(step, history, error)

    def _report_missing_update(
        self, step: StepAttempt, earlier: Call, was_step: bool, error: Exception
    ) -> None:
        site, cleared = earlier.site, step.optimizer.discarded
        if (
            not was_step
            and cleared
            and cleared.serial > earlier.serial
            and _is_below(cleared.site, site)
        ):
            site = cleared.site  # on the path that gave up on the batch
        did = "stepped" if was_step else "unscaled, but not stepped,"
        sighting = self.run.report(
            "missing-update",
            site,
            f"{step.optimizer.name} was {did} at {earlier.site}, and the next iteration reached "
            f"{step.site} with no `scaler.update()` between them.",
            step=earlier.step,
            explains=error,
        )
        if sighting is not None:
            sighting.order = min(sighting.order, earlier.serial)

    def on_update_refused(self, scaler: WatchedScaler, site: Site, error: Exception) -> None:
        if (
            scaler.stepped
            or scaler.unscaled
            or not isinstance(error, (AssertionError, RuntimeError))
        ):
            return  # it was stepped, but had nothing to check: `NoGradient` tells why
        if scaler.last_update and not scaler.scale.used:
            since = f"no loss was even scaled since the `update()` at {scaler.last_update}"
        else:
            since = "neither `scaler.step()` nor `unscale_()` ran in this iteration"
        self.run.report(
            "update-without-step",
            site,
            f"`update()` had no overflow check to act on: {since}.",
            explains=error,
        )

    def on_step_ends(self, step: StepAttempt) -> None:
        """`unscale_()` and then a plain step is sound, until the first overflow."""
        optimizer = step.optimizer.ref()
        if step.scaler is not None:
            return
        for scaler, known in self.run.scalers.items():
            if step.optimizer in known.unscaled and step.optimizer not in known.stepped:
                for flag in overflow_flags(scaler, optimizer):
                    self.run.readback.read(flag.sum(), lambda found: self._overflowed(step, found))

    def _overflowed(self, step: StepAttempt, found: float) -> None:
        if found and any(each.fresh for each in step.histories):
            self.run.report(
                "scaler-bypassed",
                step.site,
                f"`unscale_()` had found non-finite gradients, and {step.optimizer.name}.step() "
                "applied them: only `scaler.step()` skips an overflowed step.",
                step=step.number,
            )


def _is_below(site: Site, other: Site) -> bool:
    return site.file == other.file and site.line > other.line
