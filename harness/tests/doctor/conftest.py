import gc
import json
import os
import runpy
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import ampsuite
from ampsuite.common.paths import child_environment
from ampsuite.compat.api import at_least
from ampsuite.compat.state import isolated
from ampsuite.diagnose.doctor import launch, session
from ampsuite.diagnose.doctor.observe import overhead, steps


def pytest_collection_modifyitems(items):
    if not at_least("2.4"):
        for item in items:
            if item.path.parent.name == "doctor" and "any_torch" not in item.name:
                item.add_marker(pytest.mark.skip(reason="needs the CPU scaler and fused kernels"))


@pytest.fixture(autouse=True, scope="module")
def few_objects_to_search():
    """`watch()` looks through every object for optimizers; what is imported holds none."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_torch_state():
    with isolated():
        torch.set_num_threads(1)
        yield


class Loop:
    """A small, correct training loop, with places to put a fault."""

    def __init__(self, init_scale=1024.0, **optimizer_options):
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, **optimizer_options)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)

    def step(self, after_backward=lambda: None, gain=1.0):
        inputs = torch.randn(8, 8)
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(self.model(inputs * gain), inputs[:, :1])
        self.scaler.scale(loss).backward()
        after_backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def train(self, steps=6, **options):
        for _ in range(steps):
            self.step(**options)

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


@pytest.fixture
def new_loop():
    return Loop


class FakeGpu:
    """Copies arrive a few polls late, and every wait by the doctor is written down."""

    def __init__(self):
        self.waits = []
        self.copies = 0
        self._on_host = set()

    def start_copy(self, tensor):
        host = tensor.detach().clone()
        self._on_host.add(id(host))
        self.copies += 1
        return FakeEvent(self), host

    def reader(self, name):
        original = getattr(torch.Tensor, name)

        def read(tensor, *args):
            caller = sys._getframe(1).f_code
            is_doctors = caller.co_filename.startswith(ampsuite.diagnose.doctor.__path__[0])
            if is_doctors and id(tensor) not in self._on_host:
                self.waits.append(f"{name} in {caller.co_name}")
            if is_doctors:
                self._on_host.discard(id(tensor))
            return original(tensor, *args)

        return read


class FakeEvent:
    def __init__(self, card):
        self._card, self._polls = card, 0

    def query(self):
        self._polls += 1
        return self._polls > 1

    def synchronize(self):
        self._card.waits.append("synchronize")


@pytest.fixture
def card(monkeypatch):
    """CPU tensors stand in for a GPU's."""
    card = FakeGpu()
    for module in (overhead, steps):
        monkeypatch.setattr(module, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(overhead, "capturing", lambda tensor: False)
    monkeypatch.setattr(overhead, "start_copy", card.start_copy)
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, card.reader(name))
    return card


@dataclass
class Consultation:
    status: int
    stdout: str
    stderr: str
    json: dict | None


@pytest.fixture
def doctor(tmp_path):
    """Runs the real command in a folder that holds `source` as train.py."""

    def run(source, *arguments):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        answer = tmp_path / "answer.json"
        answer.unlink(missing_ok=True)
        done = subprocess.run(
            [sys.executable, "-m", "ampsuite", "doctor", "--json", answer, *arguments],
            cwd=tmp_path,
            env=child_environment(OMP_NUM_THREADS="1"),
            capture_output=True,
            stdin=subprocess.DEVNULL,
            text=True,
        )
        parsed = json.loads(answer.read_text()) if answer.exists() else None
        return Consultation(done.returncode, done.stdout, done.stderr, parsed)

    return run


@pytest.fixture
def in_a_fork(tmp_path):
    """Runs `source` under the command's own reporter, in a copy of this warm process."""

    def run_here():
        os.chdir(tmp_path)
        reporter = session.Reporter(tmp_path, None)
        try:
            runpy.run_path(str(tmp_path / "train.py"))
        except SystemExit as leaving:
            return leaving.code
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
        finally:
            reporter.finish()
        return 0

    def run(source):
        (tmp_path / "train.py").write_text(source)
        if (child := os.fork()) == 0:
            try:
                os._exit(run_here())
            finally:
                os._exit(1)
        return launch.collect(tmp_path, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    return run
