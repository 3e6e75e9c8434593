import os
import sys
import textwrap
from pathlib import Path

import pytest

from ampsuite.matrix.ab.experiment import Side

# Steps move this clock instead of taking time, so no test depends on the machine's speed.
FAKE_CLOCK = """
import os, sys, time
now = 0.0
time.perf_counter = lambda: now
def spend(seconds):
    global now
    now += seconds
SIDE = os.environ["SIDE"]
"""


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("AMPSUITE_LOCK_DIR", str(tmp_path))
    monkeypatch.setenv("AMPSUITE_HOME", str(tmp_path / "home"))


@pytest.fixture
def sides():
    python = Path(sys.executable)
    return [Side(name, python, {**os.environ, "SIDE": name}) for name in ("base", "new")]


@pytest.fixture
def step_file(tmp_path):
    def write(body, name="mine.py"):
        (tmp_path / name).write_text(FAKE_CLOCK + textwrap.dedent(body))
        return str(tmp_path / name)

    return write
