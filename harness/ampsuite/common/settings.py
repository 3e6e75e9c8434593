"""A team's settings: `[tool.ampsuite]` in the nearest pyproject.toml. A command's flags win."""

import difflib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ampsuite.common.files import read_text
from ampsuite.common.paths import python_files
from ampsuite.errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")
PROJECT = "AMPSUITE_PROJECT"  # tells a run that `matrix` starts elsewhere where the command ran
SbatchOptions = Mapping[str, str | int]  # by sbatch's long names; true for a bare flag


@dataclass(frozen=True)
class SlurmSettings:
    minutes: int = 60  # a job's time limit
    queue_minutes: float = 720  # after which a job that has not started is given up
    retries: int = 2  # of a job that was pre-empted, or whose node failed
    options: SbatchOptions = field(default_factory=dict)  # for every job
    cards: Mapping[str, SbatchOptions] = field(default_factory=dict)  # how to ask for each type


@dataclass(frozen=True)
class Settings:
    """Paths are absolute. Whether they exist is for the command that uses them to say."""

    file: Path | None = None
    cases: tuple[Path, ...] = ()
    releases: tuple[str, ...] = ()
    cards: tuple[str, ...] = ()
    requirements: tuple[str, ...] | Path = ()  # a list, or a requirements file
    accept: Path | None = None
    slurm: SlurmSettings = SlurmSettings()
    publish_source: bool = False
    sweep_baselines: Path | None = None
    dependencies: tuple[str, ...] = ()  # of `[project]`, unless `dependencies = false`
    uv_sources: tuple[str, ...] = ()  # the packages that `[tool.uv.sources]` takes from elsewhere


def load_settings(start: Path | None = None) -> Settings:
    """The settings that hold in a folder, by default the current one."""
    folder = (start or Path.cwd()).absolute()
    candidates = (each / "pyproject.toml" for each in (folder, *folder.parents))
    file = next(filter(Path.is_file, candidates), None)
    if file is None:
        return Settings()
    try:
        return _settings(file, tomllib.loads(read_text(file)))
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None


def project_folder() -> Path:
    """Where the user's command ran, whose settings also hold for the runs that it starts."""
    return Path(os.environ.get(PROJECT) or Path.cwd())


def case_folders(flags: list[Path] | None, settings: Settings) -> tuple[Path, ...]:
    """The team's folders of cases: those of `--cases`, or else the settings'."""
    folders = [folder.expanduser() for folder in flags or settings.cases]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder}: no such folder of cases")
        refuse_broken_links(folder)
    return tuple(dict.fromkeys(folder.resolve() for folder in folders))


def refuse_broken_links(place: Path) -> None:
    """pytest would skip such a file without a word, and it may have been a case."""
    for file in python_files(place):
        if file.is_symlink() and not os.path.exists(file):  # noqa: PTH110, as a loop must not raise
            raise UserError(f"{file} is a link to {file.readlink()}, which does not exist")


class _Section:
    """A TOML table that knows which of its keys were asked for."""

    def __init__(self, name: str, value: object) -> None:
        self._name, self._values = name, _table(name, value)
        self._known: list[str] = []

    def get(self, key: str, convert: Callable[[str, object], T], default: T) -> T:
        self._known.append(key)
        return convert(f"{self._name}.{key}", self._values[key]) if key in self._values else default

    def refuse_the_rest(self) -> None:
        for key in (key for key in self._values if key not in self._known):
            guesses = difflib.get_close_matches(key, self._known, n=1)
            hint = f"did you mean {guesses[0]}?" if guesses else f"use {', '.join(self._known)}"
            raise ValueError(f"unknown key {key!r} in [{self._name}]; {hint}")


def _settings(file: Path, document: Mapping[str, object]) -> Settings:
    def path(name: str, value: object) -> Path:
        if not isinstance(value, str) or not value:
            raise ValueError(f"{name} takes a path in quotes")
        return file.parent / Path(value).expanduser()

    def paths(name: str, value: object) -> tuple[Path, ...]:
        return tuple(path(name, each) for each in _texts(name, value))

    def requirements(name: str, value: object) -> tuple[str, ...] | Path:
        return path(name, value) if isinstance(value, str) else _texts(name, value)

    tools = _table("tool", document.get("tool", {}))
    section, usual = _Section("tool.ampsuite", tools.get("ampsuite", {})), Settings()
    project = _table("project", document.get("project", {}))
    # In a checkout of ampsuite they are the harness's, which every environment gets anyway.
    wanted = section.get("dependencies", _switch, project.get("name") != "ampsuite")
    sources = _table("tool.uv.sources", _table("tool.uv", tools.get("uv", {})).get("sources", {}))
    settings = Settings(
        file,
        section.get("cases", paths, usual.cases),
        section.get("releases", _texts, usual.releases),
        section.get("cards", _texts, usual.cards),
        section.get("requirements", requirements, usual.requirements),
        section.get("accept", path, usual.accept),
        section.get("slurm", _slurm, usual.slurm),
        section.get("publish-source", _switch, usual.publish_source),
        section.get("sweep-baselines", path, usual.sweep_baselines),
        _texts("project.dependencies", project.get("dependencies", [])) if wanted else (),
        tuple(sources),
    )
    section.refuse_the_rest()
    return settings


def _slurm(name: str, value: object) -> SlurmSettings:
    section, usual = _Section(name, value), SlurmSettings()
    settings = SlurmSettings(
        section.get("minutes", _count, usual.minutes),
        section.get("queue-minutes", _duration, usual.queue_minutes),
        section.get("retries", _count, usual.retries),
        section.get("options", _sbatch_options, usual.options),
        section.get("cards", _cards, usual.cards),
    )
    section.refuse_the_rest()
    return settings


def _cards(name: str, value: object) -> Mapping[str, SbatchOptions]:
    cards = _table(name, value)
    return {card.lower(): _sbatch_options(f"{name}.{card}", cards[card]) for card in cards}


def _sbatch_options(name: str, value: object) -> SbatchOptions:
    options = {}
    for key, each in _table(name, value).items():
        # Each becomes one line of a script.
        if not isinstance(each, str | int) or not f"{key}{each}".isprintable():
            raise ValueError(f"{name}.{key} takes one line of text, a whole number, or true")
        options[key.replace("_", "-")] = each
    return options


def _table(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a table")
    return value


def _texts(name: str, value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each.strip() for each in values):
        raise ValueError(f"{name} takes a list of texts, each in quotes")
    return tuple(map(str, values))


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} takes true or false, without quotes")
    return value


def _count(name: str, value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{name} takes a whole number, 0 or more")
    return value


def _duration(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} takes a number above 0")
    return value
