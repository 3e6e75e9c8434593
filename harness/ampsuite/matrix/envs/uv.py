"""Runs uv, with pip's index and TLS settings carried over, and turns its failures into errors."""

import configparser
import contextlib
import dataclasses
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ampsuite.common.processes import Finished, run_child
from ampsuite.errors import UserError
from ampsuite.matrix.envs.requirements import named
from ampsuite.results.records.credentials import without_index_paths

OLDEST_PYTHON = Version("3.10")
TORCH_LIBRARIES = ("torch", "torchaudio", "torchvision")
_OTHER_SOURCES = ("UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_TORCH_BACKEND")

_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_REFUSAL = re.compile(
    r"hint: An index[^(]*\((?P<index>[^)]*)\).*?(?P<status>401 Unauthorized|403 Forbidden)",
    re.DOTALL,
)


class Unavailable(UserError):
    """An environment cannot be had. That says nothing about how its torch behaves."""


class NoSolution(Unavailable):
    """The index was read, and holds no set of wheels that fits."""


@dataclass(frozen=True)
class Uv:
    """uv with a set of variables. It runs in `home`, so that no project's settings apply."""

    home: Path
    variables: Mapping[str, str]
    cached_only: bool = False  # install only what adds no package to the cache

    @classmethod
    def configured(cls, home: Path) -> "Uv":
        return cls(home, with_pip_settings(os.environ))

    def using(self, **variables: str) -> "Uv":
        return dataclasses.replace(self, variables={**self.variables, **variables})

    def interpreters(self) -> dict[str, Path]:
        """An installed CPython for each minor version, such as "3.10", oldest first."""
        # A pyenv shim answers only for the selected version, so look where the real ones are.
        pyenv = Path(self.variables.get("PYENV_ROOT") or Path.home() / ".pyenv")
        folders = [Path(each) for each in self.variables.get("PATH", "").split(os.pathsep)]
        folders = [folder for folder in folders if folder != pyenv / "shims"]
        folders += sorted(pyenv.glob("versions/3.[1-9][0-9]*/bin"))
        listing = self.using(PATH=os.pathsep.join(map(str, folders)))._run(
            "python", "list", "--only-installed", "--output-format", "json"
        )
        found = {}
        for each in sorted(json.loads(listing.output), key=lambda each: Version(each["version"])):
            version = Version(each["version"])
            usual = each["implementation"] == "cpython" and each["variant"] == "default"
            if usual and version >= OLDEST_PYTHON and not version.is_prerelease:
                found[f"{version.major}.{version.minor}"] = Path(each["path"]).absolute()
        return found

    def create(self, folder: Path, interpreter: Path) -> None:
        self._run("venv", "--no-project", "--python", interpreter, folder)

    def install(self, python: Path, *arguments: str | Path) -> None:
        words = ("pip", "install", "--python", python, "--only-binary", "torch")
        uv = self.using(UV_OFFLINE="1") if self.cached_only else self
        # Offline, uv would still fill its cache from an index that is a folder.
        if self.cached_only and "Would download" in uv._run(*words, "--dry-run", *arguments).errors:
            raise Unavailable("not everything is in the cache")
        uv._run(*words, *arguments)

    def install_into(self, folder: Path, *arguments: str) -> None:
        """Installs real copies of wheels into a folder that can be carried to another machine."""
        options = ("--target", folder, "--link-mode", "copy", "--only-binary", ":all:")
        self.install(Path(sys.executable), *options, *arguments)

    def torch_version(self, requirements: Sequence[str], python: str, *options: str) -> str:
        """The torch that these requirements resolve to for a Python, installed here or not."""
        with listed(requirements) as wanted:
            arguments = ("--python-version", python, "--only-binary", ":all:", *options)
            pins = self._run("pip", "compile", wanted, "--python", sys.executable, *arguments)
        pin = re.search(r"^torch==(\S+)", pins.output, re.MULTILINE)
        if pin is None:
            raise Unavailable("uv's settings leave torch out of the resolution")
        return pin[1]

    def additions(
        self, python: Path, requirements: Sequence[str], installed: Mapping[str, str]
    ) -> list[str]:
        """The pins that these requirements add to an environment, or change in it, torch aside."""
        pinned = (f"{name}=={version}" for name, version in installed.items())
        present = list(filter(named, pinned))  # a distribution's version may be no valid one
        with (
            listed(requirements) as wanted,
            listed(present) as pins,  # uv prefers the versions that its output file already holds
            listed(f"{name}; python_version < '0'" for name in TORCH_LIBRARIES) as left_out,
        ):
            inputs = (wanted, "--override", left_out, "--python", python)
            self._run("pip", "compile", *inputs, "--no-header", "--no-annotate", "-o", pins)
            return [pin for pin in pins.read_text("utf-8").splitlines() if pin not in present]

    @property
    def sources(self) -> list[str | None]:
        """The settings that decide which build of a release is installed."""
        return [
            self.variables.get(name) for name in ("UV_INDEX", "UV_DEFAULT_INDEX", *_OTHER_SOURCES)
        ]

    def only(self, index: str) -> "Uv":
        """The same uv, reading this index and no other."""
        kept = {name: value for name, value in self.variables.items() if name not in _OTHER_SOURCES}
        return Uv(self.home, kept).using(UV_INDEX=index, UV_DEFAULT_INDEX=index)

    def _run(self, *arguments: str | Path) -> Finished:
        # With --project, the overrides of a project in the current folder cannot replace torch.
        options = ("--project", self.home, "--no-python-downloads", "--color", "never")
        finished = run_child([_program(), *options, *arguments], self.variables)
        if finished.status == 0:
            return finished
        # Any part of a private index's address may be its token.
        errors = without_index_paths(finished.errors)
        # uv goes on as if an index that refused it were empty, and says so only in a hint.
        if refusal := _REFUSAL.search(errors):
            raise Unavailable(
                f"the index {refusal['index']} answered HTTP {refusal['status']}; "
                "check its address and your credentials"
            )
        cause = _cause(errors) or f"uv {finished.ending}"
        raise NoSolution(cause) if "No solution found" in cause else Unavailable(cause)


@contextlib.contextmanager
def listed(requirements: Iterable[str]) -> Iterator[Path]:
    """A requirements file that holds these lines."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "requirements.txt")
        file.write_text("\n".join(requirements), encoding="utf-8")
        yield file


def _program() -> str:
    try:
        from uv import find_uv_bin

        return str(find_uv_bin())
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise Unavailable("uv is not installed; `pip install uv` adds it")


def _cause(errors: str) -> str:
    """uv's complaint on one line, without the progress that came before it."""
    start = re.search(r"^\s*(error:|\N{MULTIPLICATION SIGN})", errors, re.MULTILINE)
    words = re.sub("[\u2500-\u25ff]", " ", errors[start.end() if start else 0 :]).split()
    text = " ".join(words).replace(" cause: ", ": ")
    return text if len(text) <= 700 else f"{text[:700]}..."


def with_pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables, with pip's settings added where uv, which ignores them, has none."""
    pip = _pip_settings(variables)
    added = {
        "SSL_CERT_FILE": pip.get("cert") or variables.get("REQUESTS_CA_BUNDLE"),
        "SSL_CLIENT_CERT": pip.get("client-cert"),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
    }
    if not _uv_has_an_index(variables):
        added["UV_DEFAULT_INDEX"] = pip.get("index-url")
    return {name: value for name, value in added.items() if value} | dict(variables)


def _pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    chosen = variables.get("PIP_CONFIG_FILE")
    files = [
        Path("/etc/xdg/pip/pip.conf"),
        Path("/etc/pip.conf"),
        Path.home() / ".pip/pip.conf",
        _configuration_home(variables) / "pip/pip.conf",
        *([Path(chosen)] if chosen else []),
    ]
    parser = configparser.RawConfigParser(strict=False)
    for file in [] if chosen == os.devnull else files:
        with contextlib.suppress(configparser.Error, UnicodeError):  # pip's to complain about
            parser.read(file, encoding="utf-8-sig")
    pairs = [
        pair for name in ("global", "install") if name in parser for pair in parser.items(name)
    ]
    pairs += [(name[4:], value) for name, value in variables.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs}


def _uv_has_an_index(variables: Mapping[str, str]) -> bool:
    if any(variables.get(name) for name in _UV_INDEX_VARIABLES):
        return True
    chosen = variables.get("UV_CONFIG_FILE")
    usual = [_configuration_home(variables) / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    files = [Path(chosen)] if chosen else usual
    return any(file.is_file() and b"index" in file.read_bytes() for file in files)


def _configuration_home(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("XDG_CONFIG_HOME") or Path.home() / ".config")
