"""The nightly workflow's logic: `python -m ampsuite.matrix.nightly plan|publish`.

`plan` lists a job for each release and runner, and each job runs `ampsuite matrix`. `publish` adds
their records to the history, compares each environment with its own past, and builds the site.
"""

import itertools
import json
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ampsuite.common.gpus import CUDA_RULES, FIRST_EMULATED_RELEASE
from ampsuite.common.releases import CHANNELS, release_names, release_order
from ampsuite.common.settings import load_settings
from ampsuite.errors import UserError
from ampsuite.results.gate import render
from ampsuite.results.gate.accepted import accepted_by_team, apply_accepted, save_accepted
from ampsuite.results.gate.changes import EnvironmentDiff
from ampsuite.results.gate.compare import closest, compare_pair, diff_of, problem_diff, unreported
from ampsuite.results.gate.decision import Gate
from ampsuite.results.gate.speed import speed_between, speed_flags
from ampsuite.results.history.merge import (
    History,
    build_timelines,
    by_hardware,
    with_identified_gpu,
)
from ampsuite.results.history.problems import GPU_UNSUPPORTED, Problem, run_problem, timing_problem
from ampsuite.results.history.timeline import StoredRun, Timeline
from ampsuite.results.records.read import open_records
from ampsuite.results.site.build import write_site

NIGHTS_KEPT = 30
_JOB_PREFIX = "records-"

HOSTED_RUNNER = "ubuntu-latest"
_OPERATOR = "[<>=!~]=?"
# The gate asks what is new. A night is also red for what has failed before.
_FAIL_ON = frozenset({"findings", "still-failing"})


class Nights:
    """The nightly's history: a folder for each night, which holds a folder for each job."""

    def __init__(self, folder: Path, night: int, tonight: Path, jobs: Collection[str]) -> None:
        """Stores tonight's records, and reads the history up to them. All `jobs` should report."""
        self._folder, self._night = folder, night
        self.history = history = History(details=True)
        self._store(tonight)
        for number, each in self._numbered():
            history.read(each, number)
        reported = {self._job(entry) for entry in history.entries if entry.night == night}
        history.problems += [Problem("silent", "", f"job {j}") for j in jobs if j not in reported]
        self._readable = {entry.path for entry in history.entries}
        self._earlier = build_timelines(entry for entry in history.entries if entry.night < night)
        self._just_retired: list[Timeline] = []
        self._drop_retired(jobs)

    def compare(self) -> list[EnvironmentDiff]:
        """Each environment against its own past, and new releases' speed against the last."""
        timelines = self.history.timelines()
        # A job whose install failed has reported, though it could not name its GPU.
        broken = [
            each
            for c in filter(self._reported, timelines)
            for each in with_identified_gpu(c, timelines)
        ]
        found = [
            compare_pair(closest(timeline, self._earlier), timeline)
            if self._reported(timeline)
            else unreported(timeline)
            for timeline in (*timelines, *self._just_retired)
            if self._reported(timeline) or timeline not in broken
        ]
        return [*found, *self._slowdowns(), *map(problem_diff, self.history.general_problems())]

    def expect_sweeps(self) -> None:
        """Makes it a problem that a sweep did not run tonight, whatever earlier nights have."""
        self.history.problems += [
            Problem("unswept", "it has not run tonight", timeline.name)
            for timeline in self.history.timelines()
            if not timeline.is_profile and not timeline.problems and self._reported(timeline)
            if not timeline.latest.sweep and not timeline.unusable
        ]

    def expect_timings(self, references: Mapping[str, str]) -> list[str]:
        """Makes it a problem that a job was not timed against its reference job's release.

        Returns the jobs that are excused, because their runner cannot use that release.
        """
        tonight, excused = defaultdict(list), []
        for entry in self.history.entries:
            if entry.night == self._night:
                tonight[self._job(entry)].append(entry)
        for job, reference in references.items():
            if not any(entry.record.throughput for entry in tonight[job]):
                continue
            pairs = [entry for entry in tonight[job] if entry.record.comparison]
            problems = [run_problem(entry.record) for entry in tonight[reference]]
            if any(problem and problem.kind == GPU_UNSUPPORTED for problem in problems):
                self.history.entries = [e for e in self.history.entries if e not in pairs]
                excused.append(job)
            elif not pairs:
                self.history.problems.append(Problem("untimed", "it has not run", f"job {job}"))
        return excused

    def prune(self) -> None:
        """Drops the oldest nights, except for the runs that a comparison still needs."""
        needed = {
            entry.path for timeline in self.history.timelines() for entry in timeline.needed_runs
        }
        folders = [folder for _, folder in self._numbered()]
        for folder in folders:
            for file in set(folder.rglob("*.json")) - needed:
                if folder in folders[:-NIGHTS_KEPT]:
                    file.unlink()
                elif file not in self._readable:  # reported tonight, and then set aside
                    file.replace(file.with_suffix(".unread"))
            if not any(folder.rglob("*.json")):
                shutil.rmtree(folder)

    def _slowdowns(self) -> Iterator[EnvironmentDiff]:
        """Confirmed slowdowns of the newest release and the channels. Older ones are history."""
        timings = self.history.timings()
        tonight = [t for t in self.history.timelines() if t.results and self._reported(t)]
        for timelines in by_hardware(tonight).values():
            numbered = sum(timeline.release not in CHANNELS for timeline in timelines)
            for old, new in itertools.pairwise(timelines[max(numbered - 2, 0) :]):
                changes, speed, runs = speed_between(old, new, timings)
                if slower := [change for change in changes if change.kind == "slower"]:
                    yield diff_of(old, new, slower, speed, runs)

    def _store(self, tonight: Path) -> None:
        for file, _, _ in open_records(tonight, self.history.complain) if tonight.exists() else []:
            copy = self._folder / str(self._night) / file.relative_to(tonight)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)

    def _numbered(self) -> list[tuple[int, Path]]:
        folders = [(int(f.name), f) for f in self._folder.glob("*") if f.name.isdecimal()]
        return sorted(each for each in folders if each[0] <= self._night)

    def _job(self, entry: StoredRun) -> str:
        """The job that made a run, or "" if its record lies in no job's folder."""
        assert entry.path is not None
        folders = entry.path.relative_to(self._folder).parts[1:-1]
        return folders[0].removeprefix(_JOB_PREFIX) if folders else ""

    def _reported(self, timeline: Timeline) -> bool:
        return timeline.entries[-1].night == self._night

    def _drop_retired(self, jobs: Collection[str]) -> None:
        """Forgets environments whose job is no longer planned, or has moved to a new build.

        One that reported last night is kept for one more comparison, so that dropping a job is
        noticed. Failed timings of earlier nights are forgotten too.
        """
        entries, timelines = self.history.entries, self.history.timelines()
        tonight = list(filter(self._reported, timelines))
        last_night = max((e.night for e in entries if e.night < self._night), default=None)
        retired = {
            entry
            for entry in entries
            if entry.night < self._night
            and entry.record.comparison
            and timing_problem(entry.record)
        }
        for timeline in timelines:
            last, replaced = timeline.entries[-1], closest(timeline, tonight)
            if timeline not in tonight and (replaced or self._job(last) not in jobs):
                retired.update(timeline.entries)
                if last.night == last_night and timeline.results and not replaced:
                    self._just_retired.append(timeline)
        self.history.entries = [entry for entry in entries if entry not in retired]


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
GpuRunners = Annotated[
    str, typer.Option(envvar="GPU_RUNNERS", help="Labels, as in a100,v100<2.11.")
]
NightlyIndex = Annotated[str, typer.Option(envvar="AMPSUITE_NIGHTLY_INDEX")]
Releases = Annotated[
    str, typer.Option(envvar="AMPSUITE_RELEASES", help="In place of the settings' or the table's.")
]


def jobs(gpu_runners: str, nightly_index: str, releases: str) -> list[dict[str, Any]]:
    """A job for each release and runner. With no label, none waits for a GPU runner."""
    in_settings = ",".join(load_settings().releases)
    names = release_names(releases.strip() or in_settings or "all,latest")
    if nightly_index and "nightly" not in names:
        names.append("nightly")
    # A team's profiles are the GPUs in its settings, which `ampsuite matrix` reads itself.
    hosted = {"runner": [HOSTED_RUNNER], "device": "cpu", "profiles": "" if in_settings else "all"}
    planned = _jobs_on("cpu", names, {**hosted, "label": ""})
    for job in planned:
        if job["profiles"] and release_order(job["torch"]) >= release_order(FIRST_EMULATED_RELEASE):
            job["profiles"] += f",{CUDA_RULES}"
    for label, chosen in _releases_by_label(gpu_runners, names).items():
        gpu = {"runner": ["self-hosted", label], "device": "cuda", "profiles": "", "label": label}
        planned += _jobs_on(f"gpu-{label}", chosen, gpu)
    return planned


def _jobs_on(runner: str, releases: list[str], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Each release is timed against the runner's newest. A channel moves, so it comes last."""
    numbered = [release for release in releases if release not in CHANNELS]
    reference = max(numbered, key=release_order, default=releases[0])
    return [
        {
            "name": f"{release}-{runner}",
            "torch": release,
            "reference": "" if release == reference else reference,
            "reference_job": f"{reference}-{runner}",
            **settings,
        }
        for release in releases
    ]


def _releases_by_label(gpu_runners: str, releases: list[str]) -> dict[str, list[str]]:
    """Reads "a100, v100<2.11": labels, each with any bounds on its releases, written as for pip."""
    chosen: dict[str, set[str]] = {}
    for entry in re.findall(r"[^\s,]+", re.sub(rf"[\s,]*({_OPERATOR})\s*", r"\1", gpu_runners)):
        label, *bounds = re.split(f"(?<![<>=!~])(?={_OPERATOR})", entry)
        try:
            allowed = SpecifierSet(",".join(bounds), prereleases=True)
        except InvalidSpecifier:
            allowed = None
        if allowed is None or not re.fullmatch(r"[\w.-]+", label, re.ASCII):
            raise UserError(f"GPU_RUNNERS holds {entry!r}; write labels as in a100,v100<2.11")
        # A channel counts as newer than any release.
        found = {name for name in releases if ("9999" if name in CHANNELS else name) in allowed}
        if not found:
            raise UserError(f"GPU_RUNNERS: {entry} admits none of {', '.join(releases)}")
        chosen.setdefault(label, set()).update(found)
    return {label: [name for name in releases if name in chosen[label]] for label in chosen}


@app.command()
def plan(
    gpu_runners: GpuRunners = "", nightly_index: NightlyIndex = "", releases: Releases = ""
) -> None:
    """Print the night's jobs, as a step's output."""
    if not nightly_index:
        print("AMPSUITE_NIGHTLY_INDEX is not set, so torch's nightly is left out", file=sys.stderr)
    print(f"jobs={json.dumps(jobs(gpu_runners, nightly_index, releases))}")


@app.command()
def publish(
    tonight: Annotated[Path, typer.Option(help="Holds a folder records-JOB for each job.")],
    history: Annotated[Path, typer.Option(help="Holds a folder for each night.")],
    night: Annotated[int, typer.Option(min=0, help="A number that grows from night to night.")],
    site: Annotated[Path, typer.Option(help="Where the report goes.")],
    gpu_runners: GpuRunners = "",
    nightly_index: NightlyIndex = "",
    releases: Releases = "",
    sweep: Annotated[str, typer.Option(envvar="SWEEP", help="Set if the jobs sweep.")] = "",
    accept: Annotated[Path | None, typer.Option(help="Accepted changes, as for compare.")] = None,
    write_accepted: Annotated[
        Path | None, typer.Option(help="Gets a copy of that file, with tonight's findings added.")
    ] = None,
) -> None:
    """Print what changed as Markdown, add tonight to the history, and build the report."""
    planned = jobs(gpu_runners, nightly_index, releases)
    nights = Nights(history, night, tonight, [job["name"] for job in planned])
    untimed = nights.expect_timings(
        {job["name"]: job["reference_job"] for job in planned if job.get("reference")}
    )
    if sweep:
        nights.expect_sweeps()
    accepted = accepted_by_team(accept)
    # The file also holds what a move between releases changes, which no night would find.
    diffs, _stale = apply_accepted(nights.compare(), accepted)
    gate = Gate(diffs, fail_on=_FAIL_ON)
    print(render.as_markdown(gate), flush=True)
    if flags := speed_flags(nights.history, accepted):
        print(f"\n{render.speed_flags_as_markdown(flags)}", flush=True)
    if untimed:
        print(
            f"\nNot timed in pairs, as the runner cannot use its newest release: "
            f"{', '.join(untimed)}. Bound its releases in `GPU_RUNNERS`, as in `v100<2.11`.",
            flush=True,
        )
    if write_accepted:
        save_accepted(write_accepted, gate.accepting(accepted, f"Seen on night {night}."))
    if nights.history.entries:
        write_site(lambda: nights.history, site, accepted)
    nights.prune()
    raise typer.Exit(int(not gate.passes))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # as a job summary is
    try:
        app()
    except UserError as error:
        print(f"ampsuite: {error}", file=sys.stderr)
        sys.exit(2)
