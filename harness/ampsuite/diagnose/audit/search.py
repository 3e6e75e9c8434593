"""The smallest plan that holds.

It adds the likeliest suspects until the plan holds, takes out whatever it holds without, and
replaces each container by what is inside it. So the trials follow the culprits, not the model.
"""

import contextlib
from collections.abc import Sequence

from ampsuite.compat.watchpoints import CAN_TRACE
from ampsuite.diagnose.audit import suspects
from ampsuite.diagnose.audit.places import has_code_of_its_own, is_inside
from ampsuite.diagnose.audit.results import LARGEST, CodeLine, Fp32Plan, Overflow
from ampsuite.diagnose.audit.trials import PlanRun, PrecisionBench

Unit = str | CodeLine  # a module's name, or a line
MOST_TRIALS = 500
_LEAST_HEADROOM = 1.05


class _OutOfTrials(Exception):
    pass


class PlanSearch:
    def __init__(self, bench: PrecisionBench, failed: PlanRun) -> None:
        self.minimal = True
        self._bench = bench
        self._list_the_units()
        self._held: dict[frozenset[Unit], bool] = {frozenset(): False}
        self._leads = {frozenset[Unit](): _leads_from(failed)}
        self._overflows = dict.fromkeys(failed.worst[0].overflows)

    def _list_the_units(self) -> None:
        twins = [batch.reference for batch in self._bench.batches]
        ran = {name for each in twins for name in each.modules}
        modules = dict(self._bench.rig.model.named_modules())
        self._modules = [name for name in modules if name in ran]
        self._lines = [
            line
            for line in dict.fromkeys(line for each in twins for line in each.lines)
            if CAN_TRACE and (line.module is None or has_code_of_its_own(modules[line.module]))
        ]

    def overflows(self) -> list[Overflow]:
        """The first of each line. One hides those after it, so they come from all the trials."""
        first = {each.at: each for each in reversed(self._overflows)}
        return list(reversed(first.values()))

    def smallest(self) -> Fp32Plan | None:
        plan = self._smallest_so_far()
        while plan and self._overflows and self._bench.add_a_draw_that_overflows(plan):
            self._list_the_units()
            self._held = {units: held for units, held in self._held.items() if not held}
            plan = self._smallest_so_far()
        return plan

    def with_room(self, plan: Fp32Plan, proof: PlanRun) -> tuple[Fp32Plan, PlanRun]:
        """In a model that overflows, a layer at the very brink will do so on the next batch."""
        limit = LARGEST[self._bench.precision]
        while self._overflows:
            peaks = (each for seen in proof.passes for each in seen.peaks.items())
            at_the_brink = [
                name
                for name, peak in peaks
                if limit / _LEAST_HEADROOM < peak < limit
                and name
                and name in set(self._modules) - set(plan.keep_in_fp32)
                and not self._inside(name)
            ]
            if not at_the_brink:
                break
            wider = self._plan([*plan.keep_in_fp32, *plan.lines, *at_the_brink[:1]])
            if not (attempt := self._bench.attempt(wider, thorough=True)).holds:
                break
            plan, proof = wider, attempt
        return plan, proof

    def _smallest_so_far(self) -> Fp32Plan | None:
        """Lines are a last resort, since they have to be edited."""
        kept = self._grown([], self._modules)
        if kept is None and (lines := self._grown(self._modules, self._lines)):
            kept = [*(self._grown(lines, self._modules) or []), *lines]
        if kept is None:
            return None
        best = kept
        with contextlib.suppress(_OutOfTrials):
            best = self._pruned([], kept)
            while (inner := self._one_level_in(best)) is not None:
                best = inner
            while len(smaller := self._pruned([], best)) < len(best):
                best = smaller
        return self._plan(best)

    def narrowed(self, plan: Fp32Plan) -> Fp32Plan | None:
        """The plan with the lines that matter in the place of modules that hold functional code."""
        kept: list[Unit] = [*plan.keep_in_fp32, *plan.lines]
        with contextlib.suppress(_OutOfTrials):
            for name in plan.keep_in_fp32:
                lines = [line for line in self._lines if _is_within(line.module, name)]
                if lines:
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
        others = [each for each in kept if each != unit]
        if not self._holds([*others, *parts]):
            return None
        return [*others, *self._pruned(others, self._grown(others, parts) or [])]

    def _grown(self, fixed: Sequence[Unit], among: Sequence[Unit]) -> list[Unit] | None:
        """Some of `among` with which `fixed` holds; None if all of them are not enough."""
        added: list[Unit] = []
        step = 1
        while not self._holds([*fixed, *added], limited=False):
            tried = frozenset([*fixed, *added])
            caught, ranked = self._leads[tried]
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
        """From the least likely on, and in ever larger bites while none of them is missed."""
        rest, needed, bite = list(units), list[Unit](), 1
        while rest:
            bite = min(bite, len(rest))
            if self._holds([*fixed, *rest[:-bite], *needed]):
                del rest[-bite:]
                bite *= 2
            elif bite > 1:
                bite //= 2
            else:
                needed.insert(0, rest.pop())
        return needed

    def _holds(self, units: Sequence[Unit], limited: bool = True) -> bool:
        key = frozenset(units)
        if key not in self._held:
            if limited and len(self._held) > MOST_TRIALS:
                self.minimal = False
                raise _OutOfTrials
            attempt = self._bench.attempt(self._plan(units))
            self._held[key] = attempt.holds
            if not attempt.holds:
                self._leads[key] = _leads_from(attempt)
                self._overflows.update(dict.fromkeys(attempt.worst[0].overflows[:1]))
        return self._held[key]

    def _plan(self, units: Sequence[Unit]) -> Fp32Plan:
        chosen = set(units)
        return Fp32Plan(
            [name for name in self._modules if name in chosen],
            [line for line in self._lines if line in chosen],
        )


def _is_within(name: str | None, outer: str) -> bool:
    return name is not None and (name == outer or is_inside(name, outer))


def _leads_from(failed: PlanRun) -> tuple[list[Unit], list[Unit]]:
    """Those caught in the act, and all the modules by likelihood."""
    seen, reference = failed.worst
    lines = [each.at for each in seen.overflows] + [seen.error_at] * bool(seen.error_at)
    return [*suspects.caught(seen), *filter(None, lines)], [*suspects.ranked(seen, reference)]
