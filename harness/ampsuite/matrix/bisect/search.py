"""The search for the releases between which behaviour changes.

`search` is the algorithm, and knows behaviours only as equal or not. `Bisection` feeds it by trying
a subject in real environments.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ampsuite.common.releases import RELEASES, release_order
from ampsuite.errors import UserError
from ampsuite.matrix.bisect.subjects import Subject, Trial
from ampsuite.matrix.envs.environments import Environments, Target
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.matrix.resume import Journal, digest
from ampsuite.results.formatting import one_line

# A release's behaviour, or None where it cannot be tested.
Behaviour = Callable[[str], Hashable | None]

Points = dict[str, Target]  # the releases to search, by name, oldest first


@dataclass(frozen=True)
class Boundary:
    """Two neighbouring tested releases that behave differently."""

    before: str
    after: str
    skipped: tuple[str, ...] = ()  # between the two, so the change may lie in any of them


def usable_ends(releases: Sequence[str], usable: Callable[[str], bool]) -> Sequence[str]:
    """The releases from the first usable one to the last."""
    first = next((at for at, release in enumerate(releases) if usable(release)), None)
    if first is None:
        return []
    last = next((at for at in range(len(releases) - 1, first, -1) if usable(releases[at])), first)
    return releases[first : last + 1]


def search(releases: Sequence[str], behaviour: Behaviour, *, every: bool = False) -> list[Boundary]:
    """Halves each gap whose ends differ, so a third behaviour is bounded on both its sides.

    Both ends must be testable. A gap whose ends agree is left alone, unless `every` is set.
    """
    seen = {at: behaviour(releases[at]) for at in (0, len(releases) - 1)}
    if every:
        seen |= {at: behaviour(releases[at]) for at in range(1, len(releases) - 1)}
    while True:
        tested = sorted(at for at in seen if seen[at] is not None)
        gaps = [(low, high) for low, high in itertools.pairwise(tested) if seen[low] != seen[high]]
        untried = ([at for at in range(low, high) if at not in seen] for low, high in gaps)
        candidates = next(filter(None, untried), None)
        if candidates is None:
            return [
                Boundary(releases[low], releases[high], tuple(releases[low + 1 : high]))
                for low, high in gaps
            ]
        middle = candidates[len(candidates) // 2]
        seen[middle] = behaviour(releases[middle])


def releases_between(environments: Environments, start: str, end: str) -> Points:
    """The two ends, in either order, and the release table's releases between them."""
    names = [environments.resolve(name) if name == "latest" else name for name in (start, end)]
    first, last = sorted(names, key=lambda name: public_version(environments, name))
    low, high = public_version(environments, first), public_version(environments, last)
    if low == high:
        raise UserError(f"both ends are torch {low}; name two releases")
    inner = [row.torch for row in RELEASES if low < Version(row.torch) < high]
    return {name: name for name in (first, *inner, last)}


def existing(environments: Environments, interpreters: Sequence[Path]) -> Points:
    """The user's environments, by torch version. Builds of one version keep the order given."""
    paths = list(dict.fromkeys(interpreters))
    if len(paths) < 2:
        raise UserError("give --python for each of two or more environments")
    for path in paths:
        environments.identity(path)  # looks into it, and refuses one that does not work
    paths.sort(key=lambda path: release_order(environments.version(path).partition("+")[0]))
    names = [environments.version(path) for path in paths]
    for suffixes in ([_folder_name(path) for path in paths], range(1, len(paths) + 1)):
        counts = Counter(names)
        names = [f"{n} ({s})" if counts[n] > 1 else n for n, s in zip(names, suffixes, strict=True)]
    return dict(zip(names, paths, strict=True))


def public_version(environments: Environments, name: str) -> Version:
    return Version(Version(environments.resolve(name)).public)


def _folder_name(path: Path) -> str:
    return path.parent.parent.name if path.parent.name == "bin" else path.name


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
    """Tries a subject on the releases that the search asks for, each at most once."""

    def __init__(
        self,
        subject: Subject,
        points: Points,
        environments: Environments,
        say: Callable[[str], None],
        *,
        fingerprint: str,
        fresh: bool = False,
    ) -> None:
        self._subject, self._environments, self._say = subject, environments, say
        self._journal = Journal(environments.home / "bisect", fresh=fresh)
        self._points, self._fingerprint = points, fingerprint
        self._seen: dict[str, Trial] = {}
        self._compared: list[str] = []

    def run(self, *, every: bool = False, patch: bool = False) -> Answer:
        """`every` tries all releases. `patch` then searches the patches inside each change."""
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
        """Compares only results that both ends run. Any other would look like a change."""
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
        """The release's trial, with only the compared results. If it lacks one, it is skipped."""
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
            outcome = f"skipped: {seen.skipped}" if seen.skipped else distinct
            self._say(f"  {one_line(outcome)}")
        return self._seen[release]

    def _recall_or_try(self, release: str) -> Trial:
        target = self._points.get(release, release)  # a patch is not among the points
        try:
            key = digest(self._fingerprint, self._subject, self._environments.identity(target))
            if entry := self._journal.recall(key):
                self._say("  tried before the interruption")
                return Trial(**entry)
            with self._environments.open(target) as prepared:
                seen = self._subject.observe(prepared)
                self._journal.remember(key, dataclasses.asdict(seen))
        except Unavailable as error:  # not remembered: the network may be back next time
            return Trial(skipped=str(error))
        return seen
