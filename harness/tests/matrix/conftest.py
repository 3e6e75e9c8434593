"""Real uv, real virtual environments and real processes, on indexes of tiny wheels."""

import json
import os
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from ampsuite import cli
from ampsuite.common.releases import RELEASES
from ampsuite.matrix import resume
from ampsuite.matrix.envs import disk
from ampsuite.matrix.envs.requirements import HARNESS
from ampsuite.matrix.envs.uv import Uv


def add_wheel(index, name, version, files=None, needs=()):
    stem = f"{name.replace('-', '_')}-{version}"
    files = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {need}\n" for need in needs),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    folder = index / name
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    links = (f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in folder.glob("*.whl"))
    (folder / "index.html").write_text("\n".join(links))


def add_torch(index, version, code=""):
    files = {
        "torch/__init__.py": f"__version__ = {version!r}\n{code}",
        "torch/ballast": version.ljust(10**6),  # uv stores identical files once
        "stand_in_run.py": Path(__file__).with_name("stand_in_run.py").read_text(),
        "stand_in_run.pth": "import stand_in_run; stand_in_run.answer()\n",
    }
    add_wheel(index, "torch", version, files)


@pytest.fixture(scope="session")
def indexes(tmp_path_factory):
    """The usual one lacks torch 2.6.0, and its 2.8.0 does not import."""
    root = tmp_path_factory.mktemp("indexes")
    usual, cpu, nightly = root / "usual", root / "cpu", root / "nightly"
    for name in (Requirement(text).name for text in HARNESS):
        add_wheel(usual, name, "99")
    for name, version in [("numpy", "1.26"), ("torchvision", "0.1.6"), ("extra", "1")]:
        add_wheel(usual, name, version)
    for name in {Requirement(text).name for row in RELEASES for text in row.also_needs}:
        add_wheel(usual, name, "1")
    add_wheel(usual, "models", "1", needs=["torch", "extra"])
    add_wheel(usual, "models", "2", needs=["torch>=2.5", "extra"])
    add_wheel(cpu, "numpy", "2.0")
    for row in RELEASES:
        add_wheel(usual, "torchvision", row.torchvision)
        add_wheel(usual, "torchaudio", row.torchaudio)
    for version in {*(row.torch for row in RELEASES), "2.4.0", "2.5.0"} - {"2.6.0", "2.8.0"}:
        add_torch(usual, version)
    add_torch(usual, "2.8.0", "raise ImportError('libcudnn.so.9 is missing')")
    for version in ("2.2.2+cpu", "2.4.1+cpu"):
        add_torch(cpu, version)
    add_torch(nightly, "2.99.0.dev20260101+cpu")
    add_wheel(nightly, "torchvision", f"{RELEASES[-1].torchvision}.dev1", needs=["torch>2.90.dev0"])
    add_wheel(nightly, "torchaudio", f"{RELEASES[-1].torchaudio}.dev1")
    return SimpleNamespace(usual=usual.as_uri(), cpu=cpu.as_uri(), nightly=nightly.as_uri())


@pytest.fixture
def machine(indexes, tmp_path, monkeypatch):
    """A user's machine whose only Python is hidden away in pyenv."""
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_", "AMPSUITE_", "VIRTUAL_ENV", "CONDA_")):
            monkeypatch.delenv(name)
    python = tmp_path / "pyenv/versions/3.11.0/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(Path(sys.executable).resolve())
    log = tmp_path / "runs.log"
    log.touch()
    for name, value in {
        "PATH": tmp_path / "pyenv/shims",
        "PYENV_ROOT": tmp_path / "pyenv",
        "PYTHONPATH": Path(cli.__file__).parents[2],
        "PIP_CONFIG_FILE": os.devnull,
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": indexes.usual,
        "UV_CACHE_DIR": tmp_path / "users-cache",
        "UV_PYTHON_INSTALL_DIR": tmp_path / "no-pythons",
        "AMPSUITE_HOME": tmp_path / "home",
        "STAND_IN_LOG": log,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(disk, "free_bytes", lambda folder: 1000 * disk.GB)
    monkeypatch.setattr("ampsuite.matrix.envs.install._PYTHONS", ["3.11"])
    monkeypatch.setattr(resume, "PACKAGE", tmp_path / "harness")
    monkeypatch.setattr(resume, "cases_root", lambda: tmp_path / "cases")
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(
        home=tmp_path / "home",
        plan=lambda plan: monkeypatch.setenv("STAND_IN", json.dumps(plan)),
        runs=lambda: [json.loads(line) for line in log.read_text().splitlines()],
    )


@pytest.fixture
def own_environment(machine, tmp_path):
    def make(name, *packages):
        uv = Uv.configured(tmp_path)
        uv.create(tmp_path / name, Path(sys.executable))
        uv.install(tmp_path / name / "bin/python", *packages)
        return tmp_path / name

    return make


@pytest.fixture
def command(machine, monkeypatch, capfd):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["ampsuite", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output, errors = capfd.readouterr()
        return SimpleNamespace(status=ended.value.code, output=output, errors=errors)

    return run
