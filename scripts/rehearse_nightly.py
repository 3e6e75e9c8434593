"""Runs .github/workflows/nightly.yml on this machine, with `act`, and checks what it publishes.

    python scripts/rehearse_nightly.py [--short | --form team|own] [--keep DIR]

Night 1 is green. Night 2 has a planted regression, a failed install and a halved throughput, and
must be red with all three on the site. Night 3 is green again. docs/nightly.md says what this
proves. act runs each step on the host, so HOME and every cache are moved into a scratch folder.
"""

import argparse
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, STDOUT

import yaml
from packaging.requirements import Requirement
from uv import find_uv_bin

from ampsuite.common.releases import RELEASES
from ampsuite.matrix.envs.requirements import requirement_sets
from ampsuite.matrix.envs.uv import with_pip_settings

ROOT = Path(__file__).resolve().parents[1]
AMPSUITE, TEAM = "OWNER/ampsuite", "team/models"  # the first as in the manual's workflow
FORMS = {"team": TEAM, "own": AMPSUITE}
CASES = ["scaler_calls/double_step.py", "hardware/no_native_precision.py"]
SUBJECTS = "torch.nn.Linear"
BAD_NIGHT = 2

# What the front page must say on the bad night, and on no other.
FAULTS = {
    "the regression": r"weights differ",
    "the failed install": r"could not be installed",
    "the lost throughput": r"(1\.[6-9]\d|2\.\d) times the step time|samples/s, [6-9]\d% under",
}


PLANTED_CASE = '''"""A small model, into which the rehearsal plants its faults"""

import torch

from ampsuite.case import model_case

FAULTY = torch.__version__.partition("+")[0] == {faulty!r}


class Adam(torch.optim.Adam):
    def load_state_dict(self, state):
        if not FAULTY:
            super().load_state_dict(state)


def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def loss(model, x):
    passes = 40 * ({slower} if FAULTY else 1)  # enough for the rest of a step not to count
    return sum((model(x).float() - x[:, :1]).square().mean() for _ in range(passes)) / passes


CASE = model_case(model, lambda: torch.randn(24, 8), loss, optimizer=lambda p: Adam(p, lr=0.01))
'''

# The self-hosted runner has no GPU, only a driver that is too old for any release.
OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 10020; return 0; }
"""
NVIDIA_SMI = 'case "$*" in *name*) echo "Tesla T4" ;; *driver_version*) echo 440.33 ;; esac'
# Read by each step's shell. On GitHub no job would disturb the timing of another.
RUNNERS = """
if [ "${DEVICE-}" = cpu ] && [ -z "${ALONE-}" ]; then
    exec 9> "$STAND_IN/hosted.lock" && flock 9 && export ALONE=1
fi
if [ "${AMPSUITE_RUNNER-}" = t4 ]; then
    export PATH=$STAND_IN/t4:$PATH LD_LIBRARY_PATH=$STAND_IN/t4
    export UV_CONSTRAINT=$STAND_IN/t4/constraints.txt
fi
"""


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_program(path: Path, script: str) -> None:
    write(path, f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def confined_variables(scratch: Path) -> dict[str, str]:
    """The host's variables, less all that would lead a step out of the scratch folder."""
    indexes = with_pip_settings(os.environ)
    wanted = re.compile(r"LANG|LC_\w+|\w+_PROXY|SSL_\w+|UV_\w*INDEX\w*|UV_INSECURE_HOST", re.I)
    for name in ("home", "tmp"):
        (scratch / name).mkdir()
    # The host's Pythons are used, where a runner would download its own.
    uv = shlex.quote(find_uv_bin())
    write_program(scratch / "bin/uv", f'[ "$1 $2" = "python install" ] || exec {uv} "$@"')
    write_program(scratch / "bin/sudo", 'echo "a step tried: sudo $*" >&2; exit 1')
    return {name: value for name, value in indexes.items() if wanted.fullmatch(name)} | {
        "PATH": os.pathsep.join([str(scratch / "bin"), *os.get_exec_path()]),
        "HOME": str(scratch / "home"),
        "TMPDIR": str(scratch / "tmp"),
        "AMPSUITE_LOCK_DIR": str(scratch / "tmp"),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYENV_ROOT": os.environ.get("PYENV_ROOT") or str(Path.home() / ".pyenv"),
        "HOST_PYTHON": sys.executable,
        "NO_COLOR": "1",
        "ACT_DISABLE_VERSION_CHECK": "1",
    }


def stand_in_actions(folder: Path) -> Iterator[str]:
    """act's options that replace each action. One without a stand-in ends the rehearsal."""
    stand_ins = yaml.safe_load(Path(__file__).with_suffix(".yml").read_text(encoding="utf-8"))
    files = [ROOT / ".github/workflows/nightly.yml", *ROOT.glob(".github/actions/*/action.yml")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    for name, ref in sorted(set(re.findall(r"uses: (\S+)@(\S+)", text))):
        if name not in stand_ins:
            sys.exit(f"{name} has no stand-in in scripts/rehearse_nightly.yml")
        inputs = stand_ins[name]["inputs"]
        variables = {each.replace("-", "_"): f"${{{{ inputs.{each} }}}}" for each in inputs}
        step = {"shell": "bash", "env": variables, "run": stand_ins[name]["run"]}
        action = {
            "inputs": {each: {"default": default} for each, default in inputs.items()},
            "runs": {"using": "composite", "steps": [step]},
        }
        write(folder / name / "action.yml", yaml.safe_dump(action))
        repository = "/".join(name.split("/")[:2])
        yield f"--local-repository={repository}@{ref}={folder / repository}"


def lend_torch(index: Path) -> str:
    """Fills an index with wheels that only point at this Python's torch, and gives its release."""
    torch = importlib.metadata.distribution("torch")
    release = torch.version.partition("+")[0]
    tag = "cp{}{}-none-any".format(*sys.version_info)
    for requirement in map(Requirement, requirement_sets(release)[0]):
        if not requirement.name.startswith("torch"):
            continue
        version = next(iter(requirement.specifier)).version.replace("*", "0")
        stem = f"{requirement.name}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {requirement.name}\nVersion: {version}\n"
        name = f"{stem}-{tag}.whl"
        write(index / requirement.name / "index.html", f'<a href="{name}">{name}</a>')
        with zipfile.ZipFile(index / requirement.name / name, "w") as wheel:
            wheel.writestr(f"{stem}.pth", str(torch.locate_file("")))
            wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return release


def download(releases: set[str], variables: dict[str, str]) -> None:
    """Fills uv's cache, which each job then installs from."""
    code = "import sys, ampsuite.matrix.envs.environments as e\n"
    code += "with e.Environments().open(sys.argv[1]): pass"
    variables = variables | {"PYTHONPATH": str(ROOT / "harness")}
    for release in releases:
        subprocess.run([sys.executable, "-c", code, release], env=variables, check=True)


class Repository:
    """A repository with the nightly in it, and all that GitHub would keep for it."""

    def __init__(self, name: str, folder: Path, releases: list[str]) -> None:
        self.name, self.folder, self.releases = name, folder, releases
        self.ampsuite = folder / "repositories" / AMPSUITE
        self.root = folder / "repositories" / name
        self.settings = {"GPU_RUNNERS": f"t4=={releases[-1]}", "AMPSUITE_SUBJECTS": SUBJECTS}
        self._copy_ampsuite()
        if name == TEAM:
            manual = (ROOT / "docs/nightly.md").read_text(encoding="utf-8")
            caller = manual.partition("```yaml\n")[2].partition("```")[0]
            self.workflow = self.root / ".github/workflows/amp.yml"
            self.case = self.root / "ampcases/planted.py"
            write(self.workflow, f"{caller}      pages: true\n")
            write(self.root / "pyproject.toml", f"[tool.ampsuite]\nreleases = {releases}\n")
        else:
            self.workflow = self.root / ".github/workflows/nightly.yml"
            self.case = self.root / "cases/rehearsal/planted.py"
            self.settings["AMPSUITE_RELEASES"] = ",".join(releases)
        runner = folder / "t4"
        write(folder / "bashrc", RUNNERS)
        write_program(runner / "nvidia-smi", NVIDIA_SMI)
        compiler = ["cc", "-shared", "-fPIC", "-o", str(runner / "libcuda.so.1"), "-xc", "-"]
        subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)

    def _copy_ampsuite(self) -> None:
        for name in (".github", "harness/ampsuite"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, self.ampsuite / name, ignore=ignored)
        for name in ("pyproject.toml", "README.md", *(f"cases/{case}" for case in CASES)):
            write(self.ampsuite / name, (ROOT / name).read_text(encoding="utf-8"))

    def plant(self, faults: bool) -> None:
        # One release has no pairs, and from night to night a busy host can hide a halving.
        slower = 2 if len(self.releases) > 1 else 5
        faulty = self.releases[-1] if faults else None
        write(self.case, PLANTED_CASE.format(faulty=faulty, slower=slower))
        write(self.folder / "t4/constraints.txt", "torch<1" if faults else "torch")

    def run(self, night: int, options: list[str], variables: dict[str, str]) -> bool:
        """Whether the night was green."""
        command = [
            *("act", "schedule", f"--workflows={self.workflow}", *options),
            *("-P", "ubuntu-latest=-self-hosted", "-P", "t4=-self-hosted"),
            *("--container-daemon-socket=-", "--action-offline-mode", "--no-skip-checkout"),
            *("--no-cache-server", "--cache-server-addr=127.0.0.1"),
            *("--artifact-server-addr=127.0.0.1", "--secret=GITHUB_TOKEN=none"),
            f"--local-repository={AMPSUITE}@TAG={self.ampsuite}",
            *(f"--env=GITHUB_REPOSITORY={self.name}", f"--env=GITHUB_RUN_NUMBER={night}"),
            *(f"--var={name}={value}" for name, value in self.settings.items()),
        ]
        variables = variables | {"STAND_IN": str(self.folder), "BASH_ENV": "$STAND_IN/bashrc"}
        act = subprocess.run(command, cwd=self.root, env=variables, stdout=PIPE, stderr=STDOUT)
        # At every step act complains that the folder is no git repository.
        write(
            self.log(night), re.sub(r".* git re[fvp].*\n", "", act.stdout.decode(errors="replace"))
        )
        return act.returncode == 0

    def log(self, night: int) -> Path:
        return self.folder / f"night-{night}.log"

    def mistakes(self, night: int, green: bool) -> Iterator[str]:
        bad = night == BAD_NIGHT
        if green == bad:
            yield f"it should have been {'red' if bad else 'green'}"
        if (self.folder / f"artifacts/{night}/accepted/accepted.json").exists() != bad:
            yield "the artifact `accepted` belongs to a red night, and to no other"
        page = self.folder / f"pages/{night}/index.html"
        if not page.exists():
            yield "no site was deployed"
            return
        text = " ".join(re.sub(r"<[^>]*>", " ", page.read_text(encoding="utf-8")).split())
        for fault, pattern in FAULTS.items():
            if bool(re.search(pattern, text)) != bad:
                yield f"the front page {'lacks' if bad else 'shows'} {fault}"
        if not bad and "is too old" not in text:
            yield "the front page does not say why the T4 cannot use its release"


def rehearse(scratch: Path, forms: list[str], short: bool) -> bool:
    variables = confined_variables(scratch)
    options = list(stand_in_actions(scratch / "actions"))
    # One release is enough for what only ampsuite's own form has: the sweep and the profiles.
    older, newest = (release.torch for release in RELEASES[-2:])
    releases = {TEAM: [older, newest], AMPSUITE: [newest]}
    if short:
        releases[TEAM] = [lend_torch(scratch / "index")]
        variables["AMPSUITE_INDEX"] = (scratch / "index").as_uri()
    else:
        download({release for name in forms for release in releases[name]}, variables)
    passed = True
    for name in forms:
        repository = Repository(name, scratch / name.partition("/")[2], releases[name])
        for night in (1, 2) if short else (1, 2, 3):
            started = time.monotonic()
            repository.plant(faults=night == BAD_NIGHT)
            green = repository.run(night, options, variables)
            seconds = time.monotonic() - started
            print(f"{name}, night {night}: {'green' if green else 'red'}, {seconds:.0f} s")
            if mistakes := list(repository.mistakes(night, green)):
                print(repository.log(night).read_text(encoding="utf-8"), file=sys.stderr)
                print(*(f"  {mistake}" for mistake in mistakes), sep="\n")
                passed = False
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--form", choices=FORMS, help="only a team's workflow, or ampsuite's own")
    part.add_argument(
        "--short", action="store_true", help="two nights of a team's, on this Python's torch"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for logs and sites")
    arguments = parser.parse_args()
    if missing := [name for name in ("act", "cc", "flock") if not shutil.which(name)]:
        parser.error(f"not on the PATH: {', '.join(missing)}")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"--keep: {arguments.keep} exists")
    form = "team" if arguments.short else arguments.form
    forms = [FORMS[form]] if form else list(FORMS.values())
    with tempfile.TemporaryDirectory(prefix="ampsuite-rehearsal-") as temporary:
        scratch = (arguments.keep or Path(temporary)).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        return 0 if rehearse(scratch, forms, arguments.short) else 1


if __name__ == "__main__":
    sys.exit(main())
