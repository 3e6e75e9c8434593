"""Reads the two sides of a comparison: records, folders of them, releases or columns."""

import functools
import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ampsuite.common.paths import case_files, case_id, is_built_in
from ampsuite.common.releases import CHANNELS, release_name, release_order
from ampsuite.common.settings import load_settings
from ampsuite.errors import UserError
from ampsuite.results.gate.change import Column
from ampsuite.results.gate.pairing import compare_pair, compare_timelines, expecting, gap
from ampsuite.results.history.merge import SHIPPED_FOLDER, History, build_columns
from ampsuite.results.history.problems import Problem
from ampsuite.results.history.ratios import PairedTimings
from ampsuite.results.history.timeline import Timeline, hardware_of
from ampsuite.results.records.model import Environment


def compare_sides(old: str, new: str, reports: Path) -> tuple[list[Column], list[Problem]]:
    """The comparison, and the files that it could not read. A release is looked up in `reports`."""
    stored = History()
    if not (_is_records(old) and _is_records(new)):
        folders = [reports / name for name in ("runs", "ab", SHIPPED_FOLDER)]
        folders = list(filter(os.path.lexists, folders)) if reports.name != SHIPPED_FOLDER else []
        for folder in folders or [reports]:
            stored.read(folder)
    names = {entry.record.environment.channel for entry in stored.entries}
    looked_up = [side for side in (old, new) if _is_stored(side, names)]
    problems, sides, entries = list(stored.problems), [], list(stored.entries)
    for side in (old, new):
        if side in looked_up:
            sides.append(_look_up(side, stored, reports))
            continue
        given = History()
        given.read(Path(side))
        if not (columns := given.columns()):
            complaints = "\n".join(problem.detail for problem in given.problems)
            raise UserError(complaints or f"{side} holds no run of the cases, only `ab` records")
        problems += given.problems
        entries += given.entries
        sides.append(columns)
    if old in looked_up:
        sides[0] = asked_for(sides[0], sides[1])
    if new in looked_up:
        sides[1] = asked_for(sides[1], sides[0])
    problems = list(dict.fromkeys(problems))
    pair = functools.partial(compare_pair, timings=PairedTimings(entries))
    compared = expecting(compare_timelines(sides[0], sides[1], pair), team_cases())
    return [*compared, *map(gap, problems)], problems


def team_cases() -> list[str]:
    """The cases in the folders that the project's settings name. A move has to answer for each."""
    return [case_id(path) for path in case_files(load_settings().cases) if not is_built_in(path)]


def hardware_name(column: Timeline) -> str:
    """What follows the `@` in a side such as `2.4.1@v100`."""
    environment = column.environment
    return hardware_of(replace(environment, gpu=None) if column.is_profile else environment)


def _is_records(side: str) -> bool:
    """A Python environment holds none, and may have given its name to a column."""
    is_environment = any(os.path.lexists(f"{side}/{name}") for name in ("pyvenv.cfg", "conda-meta"))
    return os.path.lexists(side) and not is_environment


def _is_stored(side: str, names: Collection[str | None]) -> bool:
    """A release, a channel, or the name of an environment that `matrix --python` ran."""
    name = side.partition("@")[0]
    version = re.fullmatch(r"v?\d+\.\d+(\.\d[\w.+-]*)?", name) and not side.endswith(".json")
    return bool(name in CHANNELS or name in names or version) and not _is_records(side)


def _look_up(side: str, stored: History, reports: Path) -> list[Timeline]:
    release, on_one, hardware = side.partition("@")
    is_channel = any(entry.record.environment.channel == release for entry in stored.entries)
    name = release if is_channel else release_name(release)
    found = build_columns(e for e in stored.entries if is_named(e.record.environment, name))
    if not found:
        hint = f"{reports} holds no run of torch {name}; `ampsuite matrix --torch {name}` makes one"
        raise UserError("\n".join([hint, *(problem.detail for problem in stored.problems)]))
    chosen = [c for c in found if not on_one or hardware_name(c).lower() == hardware.lower()]
    if not chosen:
        ran = ", ".join(dict.fromkeys(map(hardware_name, found)))
        raise UserError(f"torch {name} has no run on {hardware!r}; it ran on {ran}")
    return chosen


def is_named(environment: Environment, name: str) -> bool:
    """Versions are compared as versions: `nv24.08` and `nv24.8` are the same build."""
    spellings = environment.channel or environment.release, environment.torch
    if name in spellings or not name[:1].isdigit():
        return name in spellings
    return any(release_order(each)[:2] == release_order(name)[:2] for each in spellings)


def asked_for(side: list[Timeline], other: list[Timeline]) -> list[Timeline]:
    """Shipped columns answer only for the hardware that the other side ran, if the user ran it."""
    ran = {column.environment.hardware for column in other if not column.is_shipped}
    if not ran:
        return side
    return [c for c in side if not c.is_shipped or c.environment.hardware in ran] or side
