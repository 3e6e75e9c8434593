"""An optimizer that steps with nothing new to apply, and which of five reasons it is."""

import weakref
from collections import Counter
from dataclasses import dataclass

import torch

from ampsuite.compat.tensors import leaves_behind
from ampsuite.diagnose.doctor.checks.base import Check
from ampsuite.diagnose.doctor.checks.cuts import find_cut
from ampsuite.diagnose.doctor.checks.replacement import find_replacement
from ampsuite.diagnose.doctor.observe.events import Backward, Optimizer, StepAttempt, WatchedScaler
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.sites import Site

Verdict = tuple[str, Site, str]
_MOST_DIAGNOSES = 8


@dataclass
class Tally:
    """An empty step now and then is a no-op; it is a fault once it is the rule."""

    steps: int = 0
    empty: int = 0
    streak: int = 0
    traced: int = 0
    wasteful: int = 0  # traced steps before which micro-batches were thrown away
    fed_from: Site | None = None  # the backward pass that last reached it
    verdict: Verdict | None = None

    def is_harmful(self) -> bool:
        stuck = self.streak >= 3 or (self.streak == self.steps and self.streak > 0)
        return stuck or (self.empty >= 5 and 2 * self.empty > self.steps)


class NoGradient(Check):
    OPS = frozenset({"grad"})

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._tallies: weakref.WeakKeyDictionary[Optimizer, Tally] = weakref.WeakKeyDictionary()
        self._examined: set[tuple[int, int]] = set()

    def on_op(self, op: Op) -> None:
        if self.run.backwards:
            self.run.backwards[-1].read_by_script = True

    def on_step_begins(self, step: StepAttempt) -> None:
        tally = self._tallies.setdefault(step.optimizer, Tally())
        tally.steps += 1
        fed = next((each for each in step.histories if each.fresh), None)
        if fed is not None:
            tally.streak, tally.verdict = 0, None
            tally.fed_from = fed.last.site if fed.last else None
            tally.traced += self.run.tracing
            if fed.wasted_at and self.run.tracing and not step.closure:
                self._report_waste(fed.wasted_at, step, tally)
            if len(step.histories) > 1:
                self._check_partly_replaced(step)
        elif not (step.scaler and (step.closure or step.optimizer in step.scaler.stepped)):
            self._empty_step(step, tally)

    def _empty_step(self, step: StepAttempt, tally: Tally) -> None:
        run, optimizer = self.run, step.optimizer
        stale = any(each.used_by for each in step.histories)
        if stale and optimizer.last_step and not run.models(since=optimizer.last_step.serial):
            return  # `CallOrder` calls this a double step
        if any(each.used_by not in (None, optimizer) for each in step.histories):
            if step.scaler is not None:
                self._report_shared(step)
            return
        tally.empty += 1
        tally.streak += 1
        if tally.verdict is None or tally.empty <= _MOST_DIAGNOSES:
            tally.verdict = self._diagnose(step, tally)
            run.suspect("empty step", times=2)
        cause = tally.verdict[0]
        # Zeroed or stale gradients still move the weights, by momentum or a second time.
        moves = cause == "step-without-backward" and any(slot.mark for slot in optimizer.slots)
        if moves and (stale or step.scaler):
            run.report(*tally.verdict)
        elif cause == "params-frozen":
            run.report(*tally.verdict, holds=lambda: tally.is_harmful() and self._none_trains())
        elif cause == "step-without-backward" and not moves:
            run.report(*tally.verdict, holds=lambda: tally.empty == tally.steps > 1)
        else:
            run.report(*tally.verdict, holds=tally.is_harmful)

    def _report_waste(self, site: Site, step: StepAttempt, tally: Tally) -> None:
        tally.wasteful += 1
        self.run.report(
            "grads-cleared-before-step",
            site,
            f"The backward pass at {tally.fed_from} runs more than once for each step, and this "
            f"clears its gradients in between: {step.optimizer.name} sees the last batch only.",
            holds=lambda: tally.wasteful >= max(2, 0.8 * tally.traced),
        )

    def _report_shared(self, step: StepAttempt) -> None:
        for history in step.histories:
            if history.unscaled_again_at and history.used_by:
                self.run.report(
                    "double-unscale",
                    history.unscaled_again_at,
                    f"{step.optimizer.name} shares parameters with {history.used_by.name}, for "
                    f"which their gradients had already been unscaled at {history.unscaled_at}.",
                )

    def _none_trains(self) -> bool:
        lately = self.run.steps_done - 8
        tallies = self._tallies.items()
        return all(
            t.streak for each, t in tallies if each.last_step and each.last_step.step > lately
        )

    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None:
        assert step.scaler is not None
        if step.closure or step.optimizer in step.scaler.stepped:
            return
        early = step.scaler.unscaled.get(step.optimizer)
        if not any(each.fresh for each in step.histories):
            if method == "step" or not early:
                tally = self._tallies.setdefault(step.optimizer, Tally())
                self.run.report(*self._diagnose(step, tally), explains=error)
        elif method == "step" and early and not early.had_gradients:
            self.run.report(
                "step-without-backward",
                early.site,
                "`unscale_()` ran before the backward pass, when there was no gradient to check.",
                explains=error,
            )

    def on_update_refused(self, scaler: WatchedScaler, site: Site, error: Exception) -> None:
        """A fused optimizer steps on nothing without complaint; `update()` then complains."""
        for optimizer, call in {**scaler.unscaled, **scaler.stepped}.items():
            tally = self._tallies.setdefault(optimizer, Tally())
            step = StepAttempt(optimizer, scaler, scaler.scale, call.site, call.step, closure=False)
            step.histories = [slot.history for slot in optimizer.slots]
            self.run.report(*(tally.verdict or self._diagnose(step, tally)), explains=error)

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        if error is None or all(root.requires_grad for root in backward.roots):
            return
        run = self.run
        ran = {id(param): param for model in run.models() for param in model.parameters()}
        held = [slot.param for slot in run.ledger.slots.values()]
        params = [param for param in held if id(param) in ran] or list(ran.values()) or held
        if params and not any(param.requires_grad for param in params):
            run.report(
                *self._frozen(params, "The loss has no graph", backward.site), explains=error
            )
        else:
            run.report(*self._detached(backward, params, "any parameter"), explains=error)

    def _diagnose(self, step: StepAttempt, tally: Tally) -> Verdict:
        run, optimizer = self.run, step.optimizer
        params = optimizer.params
        if not any(param.requires_grad for param in params):
            return self._frozen(params, f"{optimizer.name} has nothing to train", step.site)
        since = optimizer.last_step.serial if optimizer.last_step else optimizer.serial
        passes = [each for each in run.backwards if each.serial > since]
        for history in step.histories:
            if history.discarded_at and history.last and self._was_its_own(history.last, tally):
                return (
                    "grads-cleared-before-step",
                    history.discarded_at,
                    f"The gradients from the backward pass at {history.last.site} were cleared "
                    f"here, before the step at {step.site} could use them.",
                )
        spare = [each for each in passes if not (each.consumed or each.returns_gradients)]
        if replaced := find_replacement(run, optimizer, spare or passes):
            return ("optimizer-params-replaced", replaced.site or step.site, replaced.evidence)
        if culprit := self._pass_that_missed(optimizer, tally, passes, spare, since):
            return self._detached(culprit, params, f"{optimizer.name}'s {len(params)} parameters")
        others = "only for other parameters" if passes else "at all"
        return (
            "step-without-backward",
            step.site,
            f"{optimizer.name} was stepped, but no backward pass had filled its gradients: since "
            f"{'its last step' if optimizer.last_step else 'it was made'}, "
            f"{'backward ran' if passes else 'none ran'} {others}.",
        )

    def _was_its_own(self, backward: Backward, tally: Tally) -> bool:
        """A GAN's generator loss leaves gradients on the critic, which are rightly cleared."""
        if backward.site == tally.fed_from:
            return True
        return not backward.consumed or (tally.fed_from is None and backward.step == self.run.step)

    def _pass_that_missed(
        self,
        optimizer: Optimizer,
        tally: Tally,
        passes: list[Backward],
        spare: list[Backward],
        since: int,
    ) -> Backward | None:
        """The backward pass that was meant for this optimizer, if there was one."""
        another_is_done = any(each.consumed for each in passes)
        passes = [each for each in passes if each.roots and not each.returns_gradients]
        if tally.fed_from is not None:
            passes = [each for each in passes if each.site == tally.fed_from]
        if not passes:
            return None
        last = passes[-1]
        others = set(self.run.ledger.slots) - {id(param) for param in optimizer.params}
        if not any(id(leaf) in others for leaf in leaves_behind(last.roots)):
            return last
        # It fed another optimizer. It was meant to serve both if this one's output went into its
        # loss; but not if it is the pass for a GAN's critic, which runs twice and is cut off.
        lineage = self.run.trail.lineage()
        if not find_cut(lineage, last.roots, optimizer.params):
            return last if lineage.lost_unread and tally.fed_from else None
        if tally.fed_from or (last in spare and (another_is_done or len(passes) > 1)):
            return last
        calls = [each.module() for each in self.run.forwards if each.serial > since]
        trained = [id(each) for each in calls if each is not None and [*each.parameters()]]
        cleared_after = optimizer.last_cleared and optimizer.last_cleared.serial > last.serial
        return None if len(set(trained)) < len(trained) or cleared_after else last

    def _frozen(self, params: list[torch.Tensor], lead: str, fallback: Site) -> Verdict:
        known = (self.run.provenance.get(id(param)) for param in params)
        places = Counter(each.frozen_at for each in known if each and each.frozen_at)
        site = places.most_common(1)[0][0] if places else fallback
        return ("params-frozen", site, f"{lead}: 0 of {len(params)} parameters require grad.")

    def _detached(self, backward: Backward, params: list[torch.Tensor], whom: str) -> Verdict:
        cut = find_cut(self.run.trail.lineage(), backward.roots, params)
        site, how = cut or (backward.site, "")
        evidence = f"The loss given to backward at {backward.site} is not connected to {whom}."
        return ("graph-detached", site, f"{evidence} {how}".strip())

    def _check_partly_replaced(self, step: StepAttempt) -> None:
        run, optimizer = self.run, step.optimizer
        idle = [slot for slot in optimizer.slots if not slot.history.fresh]
        key = (optimizer.serial, len(idle))
        if not idle or key in self._examined:
            return
        self._examined.add(key)
        passes = [each.last for each in step.histories if each.last]
        if replaced := find_replacement(run, optimizer, passes):
            run.report("optimizer-params-replaced", replaced.site or step.site, replaced.evidence)
