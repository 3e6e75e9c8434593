import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ampsuite.common.paths import child_environment

HEADER = '''"""A case for a test"""
import os, signal, time
import torch
from ampsuite.case import *
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd

def trains(run):
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model), run.scaler())

def holds(run):
    run.checks += 1  # run.check() would spend seconds on imports in each new process

def case(*scenarios, **options):
    return Case(*scenarios, sources=["found here"], **options)
'''


def heed_signals():
    """A shell's background job inherits an ignored SIGINT, and one under nohup a SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Project:
    """A folder of a user's own cases, run by the real command."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {"AMPSUITE_LOCK_DIR": str(folder)}

    def add(self, name, body, folder="cases/mine"):
        path = self.folder / folder / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(body))
        return path

    def start(self, *arguments, command=("ampsuite", "run")):
        variables = child_environment(**self.variables)
        variables = {k: v for k, v in variables.items() if not k.startswith("PYTEST_")}
        if (self.folder / "site").exists():
            variables["PYTHONPATH"] = f"{self.folder / 'site'}{os.pathsep}{variables['PYTHONPATH']}"
        return subprocess.Popen(
            [sys.executable, "-m", *command, *arguments],
            cwd=self.folder,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=heed_signals,
        )

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output = process.communicate(timeout=400)[0]
        return process.returncode, output

    def install(self, name, source):
        path = self.folder / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def records(self):
        paths = sorted(Path(self.folder, "reports", "runs").glob("*.json"))
        return [json.loads(path.read_text()) for path in paths]

    def results(self):
        (record,) = self.records()
        return {result["id"]: result for result in record["results"]}

    def verdicts(self):
        return {name: result["verdict"] for name, result in self.results().items()}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
