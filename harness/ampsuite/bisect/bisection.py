"""Tries a subject on the releases that the search asks for, each at most once."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from packaging.version import Version

from ampsuite.bisect.search import Boundary, search, usable_ends
from ampsuite.bisect.subjects import CaseSubject, ScriptSubject, Trial
from ampsuite.compare.wording import one_line
from ampsuite.envs import Environments, Unavailable
from ampsuite.envs.fingerprint import circumstances, digest
from ampsuite.envs.journal import Journal
from ampsuite.errors import UserError
from ampsuite.releases import RELEASES, release_order


@dataclass(frozen=True)
class Answer:
    subject: str
    first: str  # the ends, once those that were skipped are taken off
    last: str
    boundaries: list[Boundary]
    tried: dict[str, Trial]  # oldest first, and narrowed to the results that were compared
    untried: list[str]
    not_compared: list[str]  # results that do not run at both ends


class Bisection:
    def __init__(
        self,
        subject: CaseSubject | ScriptSubject,
        environments: Environments,
        say: Callable[[str], None],
        *,
        fresh: bool = False,
    ) -> None:
        self._subject, self._environments, self._say = subject, environments, say
        self._journal = Journal(environments.home / "bisect", fresh=fresh)
        self._circumstances = circumstances()
        self._seen: dict[str, Trial] = {}
        self._compared: list[str] = []

    def run(self, start: str, end: str, *, every: bool = False, patch: bool = False) -> Answer:
        candidates = self._candidates(start, end)
        self._environments.check_space(candidates[-1:])
        tries = len(candidates) if every else 2 + (len(candidates) - 2).bit_length()
        self._say(f"{len(candidates)} releases, about {tries} tries")
        releases = list(usable_ends(candidates, lambda name: not self._observe(name).skipped))
        self._choose_results(releases)
        boundaries = search(releases, self._behaviour, every=every)
        if patch:
            coarse, boundaries = boundaries, []
            for boundary in coarse:
                boundaries += search(self._with_patches(boundary), self._behaviour, every=every)
        self._journal.finish()
        ran = {name for seen in self._seen.values() for name in seen.signatures}
        return Answer(
            self._subject.name,
            releases[0],
            releases[-1],
            boundaries,
            {name: self._narrowed(name) for name in sorted(self._seen, key=release_order)},
            [name for name in releases if name not in self._seen],
            sorted(ran - set(self._compared)),
        )

    def _candidates(self, start: str, end: str) -> list[str]:
        names = [
            self._environments.resolve(name) if name == "latest" else name for name in (start, end)
        ]
        first, last = sorted(names, key=self._version)
        low, high = self._version(first), self._version(last)
        if low == high:
            raise UserError(f"both ends are torch {low}; name two releases")
        return [first, *(row.torch for row in RELEASES if low < Version(row.torch) < high), last]

    def _version(self, name: str) -> Version:
        return Version(Version(self._environments.resolve(name)).public)

    def _with_patches(self, boundary: Boundary) -> list[str]:
        ends = [str(self._version(name)) for name in (boundary.before, boundary.after)]
        patches = {*self._environments.patches_between(*ends), *boundary.skipped}
        return [boundary.before, *sorted(patches, key=Version), boundary.after]

    def _choose_results(self, releases: Sequence[str]) -> None:
        """A result that one end cannot run would otherwise look like a change."""
        if len(releases) < 2:
            name, seen = next(pair for pair in self._seen.items() if pair[1].skipped)
            raise UserError(
                f"fewer than two releases could be tested; {name}: {one_line(seen.skipped, 900)}"
            )
        first, last = (self._seen[releases[at]].signatures for at in (0, -1))
        self._compared = [name for name in first if name in last]
        if not self._compared:
            raise UserError(
                f"no result runs on both {releases[0]} and {releases[-1]}; "
                f"bisect one of them, such as {next(iter(last))}"
            )

    def _behaviour(self, release: str) -> Hashable | None:
        return tuple(self._narrowed(release).signatures.values()) or None

    def _narrowed(self, release: str) -> Trial:
        seen = self._observe(release)
        if lacking := [name for name in self._compared if name not in seen.signatures]:
            return Trial(skipped=seen.skipped or f"{lacking[0]} did not run")
        signatures = {name: seen.signatures[name] for name in self._compared}
        return dataclasses.replace(seen, signatures=signatures)

    def _observe(self, release: str) -> Trial:
        if release not in self._seen:
            self._say(f"[try {len(self._seen) + 1}] torch {release}")
            seen = self._seen[release] = self._recall_or_try(release)
            distinct = "; ".join(dict.fromkeys(seen.texts.values()))
            told = f"skipped: {seen.skipped}" if seen.skipped else distinct
            self._say(f"  {one_line(told)}")
        return self._seen[release]

    def _recall_or_try(self, release: str) -> Trial:
        try:
            key = digest(self._circumstances, self._subject, self._environments.identity(release))
            if entry := self._journal.recall(key):
                self._say("  tried before the interruption")
                return Trial(**entry)
            with self._environments.open(release) as prepared:
                seen = self._subject.observe(prepared)
                self._journal.remember(key, dataclasses.asdict(seen))
        except Unavailable as error:  # not remembered: the network may be back next time
            return Trial(skipped=str(error))
        return seen
