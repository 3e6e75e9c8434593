"""Opens an environment for a target: builds one for a release, or prepares the user's own."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ampsuite.common.processes import run_child
from ampsuite.common.releases import CHANNELS, release_name
from ampsuite.common.settings import PROJECT, project_folder
from ampsuite.errors import UserError
from ampsuite.matrix.envs import disk
from ampsuite.matrix.envs.bundle import copy_package
from ampsuite.matrix.envs.install import (
    Recipe,
    build,
    channel_version,
    is_built,
    patches_between,
    python_of,
)
from ampsuite.matrix.envs.requirements import (
    HARNESS,
    editable_addresses,
    is_source,
    is_torchs_own,
    named,
    requirement_sets,
)
from ampsuite.matrix.envs.uv import OLDEST_PYTHON, Unavailable, Uv, listed
from ampsuite.matrix.resume import digest, source_digest
from ampsuite.results.records.credentials import without_index_paths

Target = str | Path  # a release's name, or the user's interpreter

# The only variables in which one prepared environment differs from another.
OWN_VARIABLES = ("PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE")

# Any Python can run this, so an old one gets a clear error and not a SyntaxError.
_PROBE = """
import json, platform, sys, sysconfig
packages, origins = [], []
if sys.version_info >= (3, 10):
    from importlib.metadata import distributions
    sys.path = [folder for folder in sys.path if folder]
    packages = [(each.metadata["Name"], each.metadata["Version"]) for each in distributions()]
    origins = [json.loads(each.read_text("direct_url.json") or "{}") for each in distributions()]
editable = [each["url"] for each in origins if each.get("dir_info", {}).get("editable")]
abi = sysconfig.get_config_var("SOABI")
print("\\n" + json.dumps([platform.python_version(), abi, packages] + editable))
"""


@dataclass(frozen=True)
class Prepared:
    """An environment that is ready: its Python, and the variables to run it with."""

    python: Path
    variables: dict[str, str]  # the whole environment of a child process
    packages: dict[str, str] = field(default_factory=dict)  # the further requirements' versions

    def command(self, *arguments: str) -> list[str]:
        return [str(self.python), "-m", "ampsuite", *arguments]


@dataclass(frozen=True)
class UserEnvironment:
    """An environment that the user already has. It is read and never written."""

    python: Path
    abi: str
    packages: dict[str, str]  # name to version
    editable: Sequence[str] = ()  # the URLs of editable packages' folders

    def missing(self) -> list[str]:
        """The harness's packages that it lacks or has too old, pinned to fit its own pytest."""
        wanted = [text for text in HARNESS if not self.has(text)]
        if wanted and not any(Requirement(text).name == "pytest" for text in wanted):
            wanted.append(f"pytest=={self.packages['pytest']}")
        return wanted

    def has(self, line: str) -> bool:
        """Whether a requirement is known to be met, without asking an index."""
        requirement = named(line)
        if requirement is None or requirement.extras or requirement.url:
            return False
        try:
            version = Version(self.packages.get(requirement.name, ""))
        except InvalidVersion:
            return False
        return requirement.specifier.contains(version, prereleases=True)


def parse_target(text: str) -> Target:
    """A version or a channel is a release. Anything else is a path, or a command on the PATH."""
    if text.lower() in CHANNELS or re.fullmatch(r"v?\d+\.\d[\w.+]*", text):
        return release_name(text)
    return Path(text)


def tell(text: str) -> None:
    """Prints progress, which goes to standard error."""
    print(text, file=sys.stderr, flush=True)


class Environments:
    """The environments of one command. Leaving its `with` block removes the throw-away ones.

    Without `discard`, a release is built once under `home` and kept. With it, one that is not
    already there lives only as long as its `open` block, and `peak_bytes` tells what that took.
    `home` and the indexes default to AMPSUITE_HOME, AMPSUITE_INDEX and AMPSUITE_NIGHTLY_INDEX.
    `extras` are further requirements for every target, as lines of a requirements file.
    """

    def __init__(
        self,
        home: Path | None = None,
        *,
        index: str | None = None,
        nightly_index: str | None = None,
        discard: bool = False,
        extras: Sequence[str] = (),
        say: Callable[[str], None] = tell,
    ) -> None:
        self.home = (home or _default_home()).expanduser().absolute()
        self._index = index or os.environ.get("AMPSUITE_INDEX") or None
        self._nightly_index = nightly_index or os.environ.get("AMPSUITE_NIGHTLY_INDEX") or None
        self._say, self.discard = say, discard
        self._extras = tuple(line for line in extras if not is_torchs_own(line))
        if skipped := [line.split()[0] for line in extras if is_torchs_own(line)]:
            names = without_index_paths(", ".join(skipped))
            say(f"each environment keeps its own torch, so not installed: {names}")
        self._known: dict[Target, Recipe | UserEnvironment] = {}
        self._identities: dict[Target, str] = {}
        self._uv = Uv.configured(self.home)
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            self._scratch = disk.Scratch(self.home / "scratch", disk.limit())
        except OSError as error:
            raise UserError(f"cannot keep environments in {self.home}: {error.strerror}") from None

    def __enter__(self) -> "Environments":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.close()

    @property
    def peak_bytes(self) -> int:
        """The most disk that discarded environments and their cache have taken."""
        return self._scratch.peak

    @property
    def peak_text(self) -> str:
        return f"Peak disk, environments and cache: {self.peak_bytes / disk.GB:.1f} GB"

    @contextlib.contextmanager
    def open(self, target: Target) -> Iterator[Prepared]:
        """The target's environment. Raises `Unavailable`, with the cause, if it cannot be had."""
        found = self._look_up(target)
        if isinstance(found, UserEnvironment):
            yield self._with_supplements(found)
        elif self.discard and not is_built(self._kept_folder(found)):
            with self._build_temporarily(found) as folder:
                yield self._prepared(python_of(folder))
        else:
            yield self._prepared(python_of(self._build_and_keep(found)))

    def with_bytecode(self, prepared: Prepared) -> Prepared:
        """For work that imports torch dozens of times: compiling it anew triples what each costs.

        If the user wants no bytecode beside the sources, it goes into our own folder.
        """
        variables = dict(prepared.variables)
        if variables.pop("PYTHONDONTWRITEBYTECODE", None):
            variables["PYTHONPYCACHEPREFIX"] = str(self.home / "bytecode")
        return dataclasses.replace(prepared, variables=variables)

    def identity(self, target: Target) -> str:
        """A digest that differs whenever the target stands for other packages.

        It installs nothing, but inspects an interpreter and asks the index about a channel.
        """
        if target not in self._identities:
            found = self._look_up(target)
            editable = [*editable_addresses(self._extras), *getattr(found, "editable", ())]
            folders = (Path(url2pathname(urlsplit(address).path)) for address in editable)
            code = source_digest(*folders, skipping=[self.home])
            self._identities[target] = digest(found, self._uv.sources, self._extras, code)
        return self._identities[target]

    def resolve(self, name: str) -> str:
        """A release's version. For a channel the index is asked, once."""
        self._look_up(name)
        return self.version(name)

    def version(self, target: Target) -> str:
        """The target's torch, as far as that is known without importing it."""
        found = self._known.get(target)
        if isinstance(found, UserEnvironment):
            return found.packages.get("torch", "unknown")
        if found:
            return found.version
        return target if isinstance(target, str) else "unknown"

    def patches_between(self, low: str, high: str) -> list[str]:
        return patches_between(self._uv, self._index, low, high)

    def check_space(self, targets: Sequence[Target], at_once: int = 1) -> None:
        """Refuses at the start a command that would fill the disk halfway through."""
        recipes = [self._recipe(target, target) for target in targets if isinstance(target, str)]
        unbuilt = [
            r for r in recipes if r.version in CHANNELS or not is_built(self._kept_folder(r))
        ]
        sizes = [_install_size(recipe) for recipe in unbuilt]
        if len(sizes) > 1 and not self.discard:
            needed = sum(min(size, disk.USUAL_INSTALL) for size in sizes)
            disk.require_space(self.home, needed, "--discard needs less, and ")
        held = sum(min(size, disk.USUAL_INSTALL) for size in sizes[1:at_once])
        disk.require_space(self.home, held + max(sizes, default=0))

    def _look_up(self, target: Target) -> Recipe | UserEnvironment:
        if target not in self._known:
            if isinstance(target, Path):
                self._known[target] = inspect_interpreter(target)
            elif target in CHANNELS:
                version = channel_version(self._uv, target, self._recipe(target, target).index)
                self._known[target] = self._recipe(target, version)
            else:
                self._known[target] = self._recipe(target, release_name(target))
        return self._known[target]

    def _recipe(self, name: str, version: str) -> Recipe:
        index = self._nightly_index if name == "nightly" else None
        return Recipe(version, index or self._index, self._extras)

    def _kept_folder(self, recipe: Recipe) -> Path:
        packages = digest(recipe, self._uv.sources, requirement_sets(recipe.version), HARNESS)
        return self.home / "envs" / f"torch-{recipe.version}-{packages}"

    def _build_and_keep(self, recipe: Recipe) -> Path:
        folder = self._kept_folder(recipe)
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if is_built(folder):
                self._say(f"reusing the environment of torch {recipe.version}")
            else:
                with self._installing(recipe):
                    build(self._uv, recipe, folder, self._say)
        return folder

    @contextlib.contextmanager
    def _build_temporarily(self, recipe: Recipe) -> Iterator[Path]:
        self._scratch.make_room(_install_size(recipe))
        folder = Path(tempfile.mkdtemp(prefix="torch-", dir=self._scratch.folder))
        try:
            with self._installing(recipe):
                # The user's cache is not ours to empty, so it is read and not allowed to grow.
                with contextlib.suppress(Unavailable):
                    offline = dataclasses.replace(self._uv, cached_only=True)
                    build(offline, recipe, folder, self._say)
                if not is_built(folder):
                    own = self._uv.using(
                        UV_CACHE_DIR=str(self._scratch.cache), UV_LINK_MODE="hardlink"
                    )
                    build(own, recipe, folder, self._say)
            yield folder
        finally:
            self._scratch.measure()
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _installing(self, recipe: Recipe) -> Iterator[None]:
        disk.require_space(self.home, _install_size(recipe))
        self._say(f"installing torch {recipe.version}")
        started = time.monotonic()
        try:
            yield
        except Unavailable as error:
            raise Unavailable(f"torch {recipe.version} could not be installed: {error}") from None
        self._say(f"installed in {time.monotonic() - started:.0f} s")

    def _with_supplements(self, theirs: UserEnvironment) -> Prepared:
        paths = [str(folder) for folder in self._supplements(theirs)]
        # On a cluster, PYTHONPATH may be how this interpreter finds its torch.
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths += [str(Path(path).absolute()) for path in inherited]
        prepared = self._prepared(theirs.python, *paths)
        # An import would otherwise write bytecode into the user's site-packages.
        prepared.variables["PYTHONPYCACHEPREFIX"] = str(self.home / "bytecode")
        return prepared

    def _supplements(self, theirs: UserEnvironment) -> Iterator[Path]:
        """Folders for PYTHONPATH that hold what a user's environment lacks."""
        try:
            if not all(theirs.has(line) or is_source(line) for line in self._extras):
                pins = self._uv.additions(theirs.python, self._extras, theirs.packages)
                if pins:
                    yield self._supplement(theirs, pins, "--no-deps")
            if missing := theirs.missing():
                yield self._supplement(theirs, missing)
        except Unavailable as error:
            raise Unavailable(f"the packages that it lacks did not install: {error}") from None

    def _supplement(self, theirs: UserEnvironment, missing: list[str], *options: str) -> Path:
        folder = self.home / "supplements" / digest(theirs.abi, missing)
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                self._say(f"fetching {len(missing)} packages into a folder of their own")
                draft = tempfile.mkdtemp(dir=self._scratch.folder)
                sources = [line for line in self._extras if is_source(line)]
                with listed([*sources, *missing]) as wanted:
                    self._uv.install(theirs.python, "--target", draft, "-r", wanted, *options)
                Path(draft).rename(folder)
        return folder

    @functools.cached_property
    def _package(self) -> Path:
        return copy_package(self.home / "packages", self._scratch.folder)

    def _prepared(self, python: Path, *paths: str) -> Prepared:
        foreign = ("PYTHONHOME", "VIRTUAL_ENV")
        variables = {name: value for name, value in os.environ.items() if name not in foreign}
        variables["PYTHONPATH"] = os.pathsep.join([str(self._package), *paths])
        variables["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        variables[PROJECT] = str(project_folder())
        names = [requirement.name for requirement in map(named, self._extras) if requirement]
        installed = inspect_interpreter(python, variables).packages if names else {}
        return Prepared(python, variables, {n: installed[n] for n in names if n in installed})


def inspect_interpreter(given: Path, variables: Mapping[str, str] = os.environ) -> UserEnvironment:
    """Asks a Python what it has. `given` may also be its folder, or a command on the PATH."""
    python = _locate(given)
    try:
        finished = run_child([python, "-B", "-c", _PROBE], variables, seconds=120)
    except OSError as error:
        raise Unavailable(f"{given} cannot be run: {error.strerror}") from None
    try:
        version, abi, packages, *editable = json.loads(finished.output.splitlines()[-1])
    except (ValueError, TypeError, IndexError):
        raise Unavailable(
            f"{given} is not a working Python: it {finished.ending}. {finished.last_line}".strip()
        ) from None
    if Version(version.rstrip("+")).release < OLDEST_PYTHON.release:
        raise Unavailable(f"{given} is Python {version}; ampsuite needs {OLDEST_PYTHON} or later")
    # Reversed, so that the copy that Python would import wins.
    versions = {str(canonicalize_name(n)): v for n, v in reversed(packages) if n and v}
    return UserEnvironment(python, str(abi), versions, editable)


def _locate(given: Path) -> Path:
    path = given.expanduser()
    if path.is_dir():
        path = path / "bin" / "python"
    elif not path.exists():
        path = Path(shutil.which(path) or path)
    if not path.exists():
        raise Unavailable(f"there is no interpreter at {path}")
    return path.absolute()  # not resolved: a virtual environment's python is a link out of it


def _default_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("AMPSUITE_HOME") or cache / "ampsuite")


def _install_size(recipe: Recipe) -> int:
    cpu_only = (recipe.index or "").rstrip("/").endswith("/cpu")
    return disk.CPU_INSTALL if cpu_only else disk.LARGEST_INSTALL
