"""Takes one subject through one mode."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from ampsuite.compat.state import forget_compiled_code
from ampsuite.envs.children import ending
from ampsuite.records.write import anonymous
from ampsuite.sweep import facts, roots, scripts
from ampsuite.sweep.judge import Difference, Judge
from ampsuite.sweep.observe import footprint, restoring
from ampsuite.sweep.plans import Stage
from ampsuite.sweep.pool import Announce, Death
from ampsuite.sweep.subjects import programs
from ampsuite.sweep.subjects.model import Origin, Subject
from ampsuite.sweep.trial import Trial

_DETAIL = 200  # characters


@dataclass
class Checked:
    sights: list[roots.Sight] = field(default_factory=list)
    compared: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)
    facts: dict[str, str] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)  # the dispatcher's ops
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    subject: Subject
    stage: Stage
    device: str
    known_facts: dict[str, str]

    def __call__(self, announce: Announce) -> Checked:
        warnings.simplefilter("ignore")
        torch.set_warn_always(True)  # or only the first subject of a batch would get a warning
        announce(None, scripts.HANG_SECONDS)

        def new_judge() -> Judge:
            return Judge(lambda *run: announce(run, scripts.HANG_SECONDS * self.stage.patience))

        checked, judge = Checked(), new_judge()
        results = facts.Results(self.subject, self.known_facts)
        seen: set[tuple[str, str, str]] = set()
        for trial in self.stage.plan(self.subject, self.device):
            if any(family in trial.way.composes for family, _, _ in seen):
                checked.passed_over["a part of the composition has a finding"] += 1
                continue
            judgement = judge.judge(trial, results.must_accept(trial))
            if judgement.passed_over:
                checked.passed_over[judgement.passed_over] += 1
                continue
            checked.compared += 1
            changed = results.note(trial, judgement.result)
            if found := judgement.difference or changed:
                wording = roots.message_label(found.text) if found.kind == "raises" else ""
                # The programs are one subject, and each may show something else.
                if (
                    self.subject.origin == Origin.PROGRAM
                    or (trial.way.family, found.kind, wording) not in seen
                ):
                    if sight := self._confirmed(trial, found, new_judge, found is changed):
                        checked.sights.append(sight)
                        seen.add((trial.way.family, found.kind, wording))
                    else:
                        checked.passed_over["its script does not show the difference"] += 1
        if self.stage.mode == "eager":
            checked.facts = results.facts()
            for sample in self.subject.samples:
                checked.reached |= footprint(sample, self.device).reached
        return checked

    def _confirmed(
        self, trial: Trial, found: Difference, new_judge: Callable[[], Judge], changed: bool
    ) -> roots.Sight | None:
        def shown_by(other: Trial) -> Difference | None:
            again = new_judge().judge(other, must_accept=found.kind == "raises").difference
            same = again and (again.kind, _wording(again)) == (found.kind, _wording(found))
            return again if same else None

        cause = ""
        if not changed:
            trial, found = _shrunk(trial, found, shown_by)
            cause = _cause(trial, found, shown_by)
        sight = self._sight(trial, found, cause, changed)
        forget_compiled_code()
        return sight if scripts.shows(sight.script, self.device) else None

    def _sight(self, trial: Trial, found: Difference, cause: str, changed: bool) -> roots.Sight:
        label, features = roots.subject_label(self.subject.name), frozenset[str]()
        if trial.sample.program:
            features = programs.features(trial.sample.program)
            label = "-".join(sorted(features))
        # A crash is described by the parent, which must not run the subject.
        fatal = found.kind in ("crash", "hang")
        ops = None if fatal else footprint(trial.sample, self.device, trial.training)
        return roots.Sight(
            self.subject.name,
            self.subject.origin,
            self.stage.mode,
            "" if changed else trial.way.family,
            found.kind,
            f"{anonymous(re.sub(r'0x[0-9a-f]+', '0x', found.text))[:_DETAIL]} ({trial.setting})",
            scripts.script(trial, found),
            f"changed-{label}{'-cuda-emulated' * trial.way.emulated}"
            if changed
            else cause or label,
            rooted=changed or bool(cause),
            called=features or (ops.called if ops else frozenset()),
            reached=features | (ops.reached if ops else frozenset()),
            emulated=trial.way.emulated,
        )

    def after(self, death: Death) -> Checked:
        """What is left of a check whose process died."""
        how = ending(death.status)
        match death.announced:
            case (Trial() as trial, True) if death.status != 1:
                found = Difference("hang" if death.status is None else "crash", how)
                return Checked([self._sight(trial, found, "", changed=False)], compared=1)
            case (Trial(), False) if death.status != 1:
                return Checked(passed_over=Counter({f"the twin of {self.subject.name} {how}": 1}))
        return Checked(problems=[f"the {self.stage.mode} check of {self.subject.name} {how}"])


ShownBy = Callable[[Trial], Difference | None]


def _wording(difference: Difference) -> str:
    return roots.message_label(difference.text) if difference.kind == "raises" else ""


def _simpler(trial: Trial) -> Iterator[Trial]:
    if trial.earlier:
        yield dataclasses.replace(trial, earlier=None)
    for sample in programs.smaller(trial.sample.program):
        yield dataclasses.replace(trial, sample=sample)


def _shrunk(trial: Trial, found: Difference, shown_by: ShownBy) -> tuple[Trial, Difference]:
    for simpler in _simpler(trial):
        if again := shown_by(simpler):
            return _shrunk(simpler, again, shown_by)
    return trial, found


def _cause(trial: Trial, found: Difference, shown_by: ShownBy) -> str:
    """A root that is not the subject's own: one whose removal cures it, or that the error names."""
    if trial.sample.members and not trial.way.whole:
        with restoring(trial.device):
            torch.set_autocast_cache_enabled(False)
            if not shown_by(trial):
                return "weight-cache"
    traces_backward = trial.way.family == "compile" and trial.training
    if traces_backward and not shown_by(dataclasses.replace(trial, backward_inside=True)):
        return "backward-under-autocast"
    message = found.text.partition(": ")[2]
    if found.kind == "warning" or (found.kind == "raises" and roots.names_its_cause(message)):
        return roots.message_label(message)
    return "leak" if found.kind == "state" else ""
