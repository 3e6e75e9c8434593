import gc
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import textwrap
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import ampsuite
from ampsuite.common.paths import child_environment
from ampsuite.compat.api import at_least
from ampsuite.compat.state import isolated
from ampsuite.diagnose.doctor import launch, session
from ampsuite.diagnose.doctor.diagnosis import render
from ampsuite.diagnose.doctor.observe import overhead, steps

READER = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "doctor_scripts.py"))


def advice_entries(module):
    """The broken and the fixed script of each entry. A stock script has only the second."""
    scripts = READER["scripts"]([module.ADVICE], Path(__file__).with_name("advice"))
    named = {script.name: script for script in scripts}
    healthy = (script for script in named.values() if not script.cause)
    return [(named.get(each.name[: -len("/fixed")]), each) for each in healthy]


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        entries = advice_entries(metafunc.module)
        metafunc.parametrize("entry", entries, ids=lambda pair: pair[1].name.partition("/")[0])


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
    def __init__(self, gpu):
        self._gpu, self._polls = gpu, 0

    def query(self):
        self._polls += 1
        return self._polls > 1

    def synchronize(self):
        self._gpu.waits.append("synchronize")


@pytest.fixture
def gpu(monkeypatch):
    """CPU tensors stand in for a GPU's."""
    gpu = FakeGpu()
    for module in (overhead, steps):
        monkeypatch.setattr(module, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(overhead, "capturing", lambda tensor: False)
    monkeypatch.setattr(overhead, "start_copy", gpu.start_copy)
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, gpu.reader(name))
    return gpu


@dataclass
class Finished:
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
        return Finished(done.returncode, done.stdout, done.stderr, parsed)

    return run


@pytest.fixture
def folder(monkeypatch):
    """Not `tmp_path`, which lists its parent folder for each of several hundred tests."""
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.chdir(name)
        yield Path(name)


@pytest.fixture
def in_this_process(folder):
    """Runs `source` as train.py, watched from its first line as the command would."""

    def run(source):
        (folder / "train.py").write_text(source)
        watch, crash = session.Session(), None
        # Dynamo remembers a module by its name, so it would read an earlier script's globals.
        name = f"train_{uuid.uuid4().hex}" if "torch.compile" in source else "__main__"
        watch.start(midway=False)
        try:
            runpy.run_path(str(folder / "train.py"), run_name=name)
        except (Exception, SystemExit) as error:
            crash = error
        finally:
            diagnosis = watch.stop(crash)
        return diagnosis

    return run


@pytest.fixture
def in_a_fork(folder):
    """Runs `source` under the command's own reporter, in a copy of this warm process."""

    def run_here(reports, emulate_cuda):
        if emulate_cuda:
            session.emulate_cuda(reports)
        reporter = session.Reporter(reports, None)
        try:
            runpy.run_path(str(folder / "train.py"))
        except SystemExit as leaving:
            return leaving.code
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
        finally:
            reporter.finish()
        return 0

    def run(source, emulate_cuda=False):
        (folder / "train.py").write_text(source)
        reports = Path(tempfile.mkdtemp(dir=folder))
        if (child := os.fork()) == 0:
            try:
                os._exit(run_here(reports, emulate_cuda))
            finally:
                os._exit(1)
        return launch.collect(reports, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    return run


@pytest.fixture
def entries(request):
    return advice_entries(request.module)


@pytest.fixture
def follow_advice(in_this_process, in_a_fork, folder, monkeypatch):
    """Makes the checks that advice/README.md lists, and returns the printed fix."""

    def run(script):
        """The diagnosis, and the accuracy that the script reached."""
        monkeypatch.chdir(tempfile.mkdtemp(dir=folder))
        if script.flags & {"!forked", "!cuda"}:
            diagnosis = in_a_fork(script.source, emulate_cuda="!cuda" in script.flags)
        else:
            with isolated():
                diagnosis = in_this_process(script.source)
        assert not diagnosis.own_faults, diagnosis.notes
        return diagnosis, float(Path("accuracy").read_text() if Path("accuracy").exists() else 0)

    def printed_fix(broken):
        diagnosis, accuracy = run(broken)
        assert [each.cause for each in diagnosis.findings[:1]] == [broken.cause], render(diagnosis)
        assert (accuracy > 0.9) == ("!learns-anyway" in broken.flags), accuracy
        return " ".join(re.search(r"Fix: (.*?)Case: ", render(diagnosis), re.S)[1].split())

    def follow(broken, fixed):
        if "!deepspeed" in fixed.flags:
            pytest.importorskip("deepspeed")
        if "!before-2.16.1" in fixed.flags and at_least("2.16.1"):
            pytest.skip("fixed in torch")
        if "!cuda" in fixed.flags and torch.cuda.is_available():
            pytest.skip("the CUDA emulation is for a machine with no GPU")
        printed = printed_fix(broken) if broken else ""
        if broken:
            quoted = re.search(r"^# Fix: (.*)", fixed.source, re.M)[1]
            assert quoted.lower() in printed.lower()
            code = fixed.source.replace(quoted, "")
            assert [name for name in names_to_use(quoted) if name not in code] == []
        diagnosis, accuracy = run(fixed)
        assert diagnosis.status == "healthy", render(diagnosis)
        assert accuracy > 0.9
        return printed

    return follow


def names_to_use(advice):
    """The identifiers in the advice's code, but for what it says to drop."""
    spans = re.findall(r"`([^`]+)`", re.sub(r"Drop the `[^`]+`", "", advice))
    return [name for span in spans for name in re.findall(r"\w+", span)]
