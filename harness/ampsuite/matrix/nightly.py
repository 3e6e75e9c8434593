"""The nightly workflow's logic: `python -m ampsuite.matrix.nightly plan|publish`."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ampsuite.common.gpus import CUDA_RULES, FIRST_EMULATED_RELEASE
from ampsuite.common.releases import CHANNELS, release_names, release_order
from ampsuite.common.settings import load_settings
from ampsuite.errors import UserError
from ampsuite.matrix.nights import Nights
from ampsuite.results.gate import render
from ampsuite.results.gate.accepted import accepted_by_team, apply_accepted, save_accepted
from ampsuite.results.gate.gate import Gate
from ampsuite.results.gate.slowdowns import speed_flags
from ampsuite.results.site.build import write_site

HOSTED_RUNNER = "ubuntu-latest"
_OPERATOR = "[<>=!~]=?"
# The gate asks what is new. A night is also red for what has failed before.
_FAIL_ON = frozenset({"findings", "still-failing"})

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
    names = list(dict.fromkeys([*names, *["nightly"] * bool(nightly_index)]))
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
    columns, _stale = apply_accepted(nights.compare(), accepted)
    gate = Gate(columns, fail_on=_FAIL_ON)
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
