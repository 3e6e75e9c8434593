"""Tries a subject on the releases that the search asks for, each at most once."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from packaging.version import Version

from ampsuite.common.releases import release_order
from ampsuite.errors import UserError
from ampsuite.matrix.bisect.points import Points, public_version
from ampsuite.matrix.bisect.search import Boundary, search, usable_ends
from ampsuite.matrix.bisect.subjects import Subject, Trial
from ampsuite.matrix.envs.environments import Environments
from ampsuite.matrix.envs.fingerprint import digest
from ampsuite.matrix.envs.journal import Journal
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.results.gate.wording import one_line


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
        subject: Subject,
        points: Points,
        environments: Environments,
        say: Callable[[str], None],
        *,
        circumstances: str,
        fresh: bool = False,
    ) -> None:
        self._subject, self._environments, self._say = subject, environments, say
        self._journal = Journal(environments.home / "bisect", fresh=fresh)
        self._points, self._circumstances = points, circumstances
        self._seen: dict[str, Trial] = {}
        self._compared: list[str] = []

    def run(self, *, every: bool = False, patch: bool = False) -> Answer:
        candidates = list(self._points)
        self._environments.check_space([self._points[candidates[-1]]])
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
        order = sorted(self._seen, key=release_order) if patch else candidates
        return Answer(
            self._subject.name,
            releases[0],
            releases[-1],
            boundaries,
            {name: self._narrowed(name) for name in order if name in self._seen},
            [name for name in releases if name not in self._seen],
            sorted(ran - set(self._compared)),
        )

    def _with_patches(self, boundary: Boundary) -> list[str]:
        ends = [
            str(public_version(self._environments, name))
            for name in (boundary.before, boundary.after)
        ]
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
        target = self._points.get(release, release)  # a patch is not among the points
        try:
            key = digest(self._circumstances, self._subject, self._environments.identity(target))
            if entry := self._journal.recall(key):
                self._say("  tried before the interruption")
                return Trial(**entry)
            with self._environments.open(target) as prepared:
                seen = self._subject.observe(prepared)
                self._journal.remember(key, dataclasses.asdict(seen))
        except Unavailable as error:  # not remembered: the network may be back next time
            return Trial(skipped=str(error))
        return seen
