"""What the baselines expect of one release on one kind of hardware, and a sweep held to that.

Most machines have no baseline of their own. They are held to what the others know.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from ampsuite.common.releases import release_order
from ampsuite.results.baselines import known_findings
from ampsuite.results.baselines.known_findings import Baseline
from ampsuite.results.records.sweep import Sweep, SweepFinding


class ExpectedFindings:
    def __init__(self, hardware: str, release: str, folders: Sequence[Path] = ()) -> None:
        """By default the folders are the project's and the shipped one."""
        self._hardware, self._release = hardware, release
        found = [
            (kind, baseline)
            for folder in folders or known_findings.usual_folders()
            for kind, baseline in known_findings.baselines(folder).items()
        ]
        self._own = [baseline for kind, baseline in found if kind == hardware]
        self._of_its_type = [b for kind, b in found if _device_type(kind) == _device_type(hardware)]
        # Most bugs lie above the kernels, so a GPU has the CPU's too. The reverse excuses nothing.
        on_a_cpu = _device_type(hardware) == "cpu"
        self._all = self._of_its_type if on_a_cpu else [baseline for _, baseline in found]

    def judge(self, sweep: Sweep) -> Sweep:
        """Says which findings are known and which are gone. One that has spread is not known."""
        held_to = {mode: release for mode in sweep.modes if (release := self._held_to(mode))}
        expected: set[tuple[str, str]] = set()
        for mode in sweep.modes:
            pairs = self._expected(mode)
            expected.update(pairs, itertools.product(dict(pairs), self._never_seen(mode)))
        shipped = known_findings.baselines().get(self._hardware, Baseline()).findings

        def judged(finding: SweepFinding) -> SweepFinding:
            known = {(finding.id, name) for name in (finding.subject, *finding.also)} <= expected
            script = "" if known and finding.id in shipped else finding.script
            return dataclasses.replace(finding, known=known, script=script)

        is_whole = not sweep.selection and not sweep.problems
        due = {name for mode, release in held_to.items() for name in self._due(mode, release)}
        return dataclasses.replace(
            sweep,
            findings=list(map(judged, sweep.findings)),
            baselines=held_to,
            gone=sorted(due - {each.id for each in sweep.findings}) if is_whole else [],
            borrowed=[mode for mode in sweep.modes if not _having(self._own, mode, self._release)],
        )

    def facts(self) -> dict[str, str]:
        """The result dtypes to expect. They follow from the device's type, with few exceptions."""
        release = self._held_to("eager")
        if own := _having(self._own, "eager", release):
            return own[0].facts_on(release)
        sources = _having(self._of_its_type, "eager", release)
        if not sources:
            return {}
        facts = sources[0].facts_on(release)
        for other in self._of_its_type:
            for shared in other.facts.keys() & sources[0].facts.keys():
                differing = other.facts_on(shared).items() ^ sources[0].facts_on(shared).items()
                facts = {key: facts[key] for key in facts.keys() - dict(differing).keys()}
        return facts

    def _held_to(self, mode: str) -> str:
        """The swept release that answers for this one: itself, another patch of it, or the newest.

        Empty for a release between two others, whose own bugs nobody has seen.
        """
        nearest = _nearest(self._all, mode, self._release)
        answering = [each for each in nearest if _series(each) == _series(self._release)]
        answering += [r for b in self._all if (r := b.release_for(mode, self._release))]
        return max(answering, key=release_order, default="")

    def _expected(self, mode: str) -> set[tuple[str, str]]:
        if own := _having(self._own, mode, self._release):
            return _shown(own, mode, [self._release])
        nearest = _nearest(self._all, mode, self._release)
        closest = [each for each in self._all if set(nearest) & set(each.swept.get(mode, []))]
        expected = _shown(closest, mode, nearest)
        # A baseline of other releases still tells what only its hardware shows.
        for baseline in self._all:
            for release in _nearest([baseline], mode, self._release):
                expected |= baseline.shown_on(mode, [release]) - _shown(closest, mode, [release])
        return expected

    def _never_seen(self, mode: str) -> set[str]:
        """Subjects that the other hardware refuses under autocast, as AVX2 does an LSTM.

        Its baseline cannot say whether a known bug reaches them, so that is no spread.
        """
        nearest = _nearest(self._all, mode, self._release)
        if any(_having(self._own, mode, release) for release in nearest):
            return set()
        return {
            subject
            for release in nearest
            for baseline in _having(self._all, mode, release)
            for subject, fact in baseline.facts_on(release).items()
            if "fp32 gives refused" in fact
        }

    def _due(self, mode: str, release: str) -> set[str]:
        """What only this hardware's own baseline can say has gone."""
        return {name for name, _ in _shown(_having(self._own, mode, release)[:1], mode, [release])}


def _device_type(hardware: str) -> str:
    return hardware.partition("-")[0]


def _series(release: str) -> list[str]:
    return release.split(".")[:2]


def _having(baselines: Iterable[Baseline], mode: str, release: str) -> list[Baseline]:
    return [each for each in baselines if release in each.swept.get(mode, [])]


def _shown(baselines: Iterable[Baseline], mode: str, releases: list[str]) -> set[tuple[str, str]]:
    return {pair for each in baselines for pair in each.shown_on(mode, releases)}


def _nearest(baselines: Iterable[Baseline], mode: str, release: str) -> list[str]:
    """The release itself if it was swept, or else the swept ones on either side of it."""
    swept = {each for baseline in baselines for each in baseline.swept.get(mode, [])}
    if release in swept:
        return [release]
    order = sorted({*swept, release}, key=release_order)
    at = order.index(release)
    return [*order[:at][-1:], *order[at + 1 :][:1]]
