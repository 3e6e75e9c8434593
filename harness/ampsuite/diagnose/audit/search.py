"""Finds the smallest plan that holds.

It adds the likeliest suspects until the plan holds, takes out whatever it holds without, and
replaces each container by what is inside it. So the number of trials follows the number of layers
at fault, and not the size of the model. A wrong guess costs trials, and never gives a wrong plan.
"""

import itertools
import math
import time
from collections.abc import Mapping, Sequence

from ampsuite.compat import tolerances
from ampsuite.compat.watchpoints import CAN_TRACE
from ampsuite.diagnose.audit.locations import CodeLine, is_inside
from ampsuite.diagnose.audit.results import LARGEST, Fp32Plan, Overflow, SearchEnd
from ampsuite.diagnose.audit.sketches import Sketch
from ampsuite.diagnose.audit.tracing import OutputKey, Trace
from ampsuite.diagnose.audit.trials import Trial, Trials, layer_errors

Unit = str | CodeLine  # a module's name, or a line
TIME_LIMIT_SECONDS = 180.0
_LEAST_HEADROOM = 1.05


class _OutOfTime(Exception):
    pass


class PlanSearch:
    """Its public attributes hold what is known so far, however `run` ends."""

    def __init__(self, trials: Trials, failed: Trial) -> None:
        self.end: SearchEnd = "interrupted"
        self.best: Trial | None = None  # of a plan that holds
        self.at_the_brink: list[str] = []
        self.narrower: Fp32Plan | None = None
        self._trials = trials
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS
        self._overflows = dict.fromkeys(failed.worst[0].overflows)
        # For each set of units that was tried: None if it holds, or else its failure's suspects.
        self._suspects: dict[frozenset[Unit], tuple[list[Unit], list[Unit]] | None] = {}
        if not trials.weight_fault:  # or else the empty plan, with fp32 weights, is still to try
            self._suspects[frozenset()] = _suspects_in(failed)
        self._list_the_units()

    @property
    def overflows(self) -> list[Overflow]:
        """The first of each line. One hides those after it, so they come from all the trials."""
        first = {each.at: each for each in reversed(self._overflows)}
        return list(reversed(first.values()))

    def run(self) -> None:
        try:
            kept = self._smallest()
            while kept is not None and self._overflows_on_another_draw(kept):
                kept = self._smallest()
            if kept is not None:
                self._settle_on(kept)
        except _OutOfTime:
            self.end = "timed-out"
        else:
            self.end = "finished"

    def _list_the_units(self) -> None:
        ran = {name for each in self._trials.fp32 for name in each.modules}
        modules = dict(self._trials.runner.model.named_modules())
        self._modules = [name for name in modules if name in ran]
        # The user cannot edit a line of torch's own modules.
        editable = {None, *(n for n in ran if not type(modules[n]).__module__.startswith("torch."))}
        lines = dict.fromkeys(line for each in self._trials.fp32 for line in each.lines)
        self._lines = [line for line in lines if CAN_TRACE and line.module in editable]

    def _smallest(self) -> list[Unit] | None:
        """Lines are a last resort, since they have to be edited."""
        kept = self._grown([], self._modules)
        if kept is None and (lines := self._grown(self._modules, self._lines)):
            kept = [*(self._grown(lines, self._modules) or []), *lines]
        if kept is None:
            return None
        kept = self._pruned([], kept)
        while (inner := self._one_level_in(kept)) is not None:
            kept = inner
        while len(smaller := self._pruned([], kept)) < len(kept):
            kept = smaller
        return kept

    def _overflows_on_another_draw(self, kept: list[Unit]) -> bool:
        """If so, that draw joins the batches, and no plan is known to hold any more."""
        if not (self._overflows and self._trials.add_a_draw_that_overflows(self._plan(kept))):
            return False
        self.best = None
        self._suspects = {units: each for units, each in self._suspects.items() if each}
        self._list_the_units()
        return True

    def _settle_on(self, kept: list[Unit]) -> None:
        if self.best is None or self.best.plan != self._plan(kept):
            trial = self._trial(kept)
            self.best = trial if trial.holds else self.best
        if self.best is None:
            return
        best = self.best
        # In a model that overflows, a layer at the very brink will do so on the next batch.
        while self._overflows and (name := self._layer_at_the_brink(best)):
            if not (trial := self._trial([*_units(best.plan), name])).holds:
                break
            self.best = best = trial
            self.at_the_brink.append(name)
        try:
            self.narrower = self._with_lines_for_modules(best.plan)
        finally:
            self.best = best

    def _layer_at_the_brink(self, trial: Trial) -> str | None:
        limit = LARGEST[self._trials.precision]
        others = set(self._modules) - set(trial.plan.keep_in_fp32)
        for name, peak in (each for trace in trial.traces for each in trace.peaks.items()):
            is_close = limit / _LEAST_HEADROOM < peak < limit
            if is_close and name and name in others and not self._inside(name):
                return name
        return None

    def _with_lines_for_modules(self, plan: Fp32Plan) -> Fp32Plan | None:
        """The plan with the lines that matter in the place of modules that hold functional code."""
        kept = _units(plan)
        for name in plan.keep_in_fp32:
            if lines := [
                each for each in self._lines if each.module in (name, *self._inside(name))
            ]:
                kept = self._replaced(kept, name, [*self._inside(name), *lines]) or kept
        return None if (narrower := self._plan(kept)) == plan else narrower

    def _one_level_in(self, kept: list[Unit]) -> list[Unit] | None:
        for name in kept:
            inside = self._inside(name) if isinstance(name, str) else []
            if inside and (replaced := self._replaced(kept, name, inside)):
                return replaced
        return None

    def _inside(self, outer: str) -> list[str]:
        return [name for name in self._modules if is_inside(name, outer)]

    def _replaced(self, kept: list[Unit], unit: Unit, parts: Sequence[Unit]) -> list[Unit] | None:
        """`kept`, with as few of `parts` as will do in the place of `unit`."""
        others = [each for each in kept if each != unit]
        if not self._holds([*others, *parts]):
            return None
        return [*others, *self._pruned(others, self._grown(others, parts) or [])]

    def _grown(self, fixed: Sequence[Unit], among: Sequence[Unit]) -> list[Unit] | None:
        """Some of `among` with which `fixed` holds; None if all of them are not enough."""
        added: list[Unit] = []
        step = 1
        while suspects := self._failure([*fixed, *added]):
            caught, ranked = suspects
            tried = {*fixed, *added}
            left = dict.fromkeys(unit for unit in among if unit not in tried)
            if not left:
                return None
            fresh = [unit for unit in caught if unit in left]
            if not fresh:
                fresh = [unit for unit in dict.fromkeys([*ranked, *left]) if unit in left][:step]
                step *= 2 if step < 8 else 4
            added += fresh
        return added

    def _pruned(self, fixed: list[Unit], units: list[Unit]) -> list[Unit]:
        """Drops units from the least likely on, in ever larger runs while none is missed."""
        rest, needed, count = list(units), list[Unit](), 1
        while rest:
            count = min(count, len(rest))
            if self._holds([*fixed, *rest[:-count], *needed]):
                del rest[-count:]
                count *= 2
            elif count > 1:
                count //= 2
            else:
                needed.insert(0, rest.pop())
        return needed

    def _holds(self, units: Sequence[Unit]) -> bool:
        return self._failure(units) is None

    def _failure(self, units: Sequence[Unit]) -> tuple[list[Unit], list[Unit]] | None:
        key = frozenset(units)
        if key not in self._suspects:
            trial = self._trial(units)
            self._suspects[key] = None if trial.holds else _suspects_in(trial)
            if not trial.holds:
                self._overflows.update(dict.fromkeys(trial.worst[0].overflows[:1]))
            elif self.best is None or self._size(trial.plan) <= self._size(self.best.plan):
                self.best = trial
        return self._suspects[key]

    def _trial(self, units: Sequence[Unit]) -> Trial:
        if time.monotonic() >= self._deadline:
            raise _OutOfTime
        return self._trials.run(self._plan(units))

    def _size(self, plan: Fp32Plan) -> tuple[int, int]:
        """The lines to edit, and then the modules that end up in fp32."""
        covered = {each for name in plan.keep_in_fp32 for each in (name, *self._inside(name))}
        return len(plan.lines), len(covered)

    def _plan(self, units: Sequence[Unit]) -> Fp32Plan:
        chosen = set(units)
        return Fp32Plan(
            [name for name in self._modules if name in chosen],
            [line for line in self._lines if line in chosen],
            fp32_weights=bool(self._trials.weight_fault),
        )


def _units(plan: Fp32Plan) -> list[Unit]:
    return [*plan.keep_in_fp32, *plan.lines]


def _suspects_in(failed: Trial) -> tuple[list[Unit], list[Unit]]:
    """The units that raised or overflowed, and all the modules by likelihood."""
    ours, fp32 = failed.worst
    names = [ours.error_at.module] if ours.error_at else []
    for overflow in ours.overflows:
        module, after = overflow.at.module, overflow.after
        # An fp32 input is often enough for the functional code that follows a layer.
        is_functional = module is None or (after is not None and is_inside(after, module))
        names += [after, module] if is_functional else [module]
    lines = [*(each.at for each in ours.overflows), ours.error_at]
    caught = [each for each in dict.fromkeys([*names, *lines]) if each is not None]
    return [*caught], [*_by_likelihood(ours, fp32)]


def _by_likelihood(ours: Trace, fp32: Trace) -> list[str]:
    """Every module that ran. The first come from several rankings in turn."""
    parents = {name.rpartition(".")[0] for name in fp32.modules if name}
    leaves = [name for name in reversed(fp32.modules) if name not in parents]
    in_16_bits = {name for name in leaves if name in ours.peaks}
    rankings = [
        _where_error_jumps(ours.layers, fp32.layers),
        _where_error_jumps(ours.layer_gradients, fp32.layer_gradients),
        [name for name in _by_sensitivity(fp32) if name in in_16_bits],
    ]
    likely = [name for row in itertools.zip_longest(*rankings) for name in row if name]
    # Keeping a container keeps all that is in it, so the small ones come first.
    containers = sorted(fp32.modules, key=lambda name: -name.count(".") - bool(name))
    return list(dict.fromkeys([*likely, *leaves, *containers]))


def _where_error_jumps(
    ours: Mapping[OutputKey, Sketch], fp32: Mapping[OutputKey, Sketch]
) -> list[str]:
    """Each layer that doubles the error so far, and the one that fed it."""
    jumps: list[tuple[float, str, str]] = []
    level, previous = 0.01, ""
    for name, error in layer_errors(ours, fp32):
        if error > 2 * level:
            jumps.append((error / level, name, previous))
            level = error
        previous = name
    return [name for _, *names in sorted(jumps, reverse=True) for name in names]


def _by_sensitivity(fp32: Trace) -> list[str]:
    """By how far the loss moves when a layer's output is rounded."""
    scores = {}
    for key, gradient in fp32.layer_gradients.items():
        output = fp32.layers[key]
        size = tolerances.size(output.values) * tolerances.size(gradient.values)
        scores[key] = size / math.sqrt(math.prod(output.shape))
    return [name for name, _ in sorted(scores, key=scores.__getitem__, reverse=True)]
