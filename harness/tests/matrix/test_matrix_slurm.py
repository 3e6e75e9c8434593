"""`matrix --slurm` on the real Slurm that `.ci/with-slurm` starts, and never on any other."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from ampsuite.results.records.read import find_records, read_record

pytestmark = pytest.mark.skipif(
    "AMPSUITE_LOOPBACK_SLURM" not in os.environ, reason="run it under .ci/with-slurm"
)
SLURM_PROGRAMS = Path(shutil.which("sbatch") or "").parent
# The free disk is not this test's subject.
CONTROLLER = """
from ampsuite import cli
from ampsuite.matrix.envs import disk
disk.free_bytes = lambda _: 10**12
cli.main()
"""


def slurm(*command):
    return subprocess.check_output(command, text=True).split()


def until(condition):
    deadline = time.monotonic() + 45
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def by_gpu():
    """The messages of each GPU's errors, or "ok" or "partial" for a record of results."""
    found = {}
    for record in map(read_record, find_records(Path("reports/runs"))):
        told = "partial" if record.partial else record.results[0].message or "ok"
        found.setdefault(record.environment.runner, set()).add(told)
    return found


@pytest.fixture
def whole_cluster():
    """The tests count and cancel all jobs, so under xdist they take turns."""
    with FileLock(f"{os.environ['SLURM_CONF']}.lock"):
        yield
        slurm("scancel", f"--user={os.getuid()}")
        until(lambda: not slurm("squeue", "--noheader"))


@pytest.fixture
def start(whole_cluster, machine, monkeypatch):
    monkeypatch.setenv("PATH", str(SLURM_PROGRAMS), prepend=os.pathsep)
    controllers = []

    def run(settings, *words):
        Path("pyproject.toml").write_text(f"[tool.ampsuite.slurm]\n{settings}")
        command = [sys.executable, "-c", CONTROLLER, "matrix", "--slurm", *words]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # A shell's background job inherits an ignored SIGINT.
        heeds = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        controllers.append(subprocess.Popen(command, **streams, **heeds))
        return controllers[-1]

    yield run
    for controller in controllers:
        controller.kill()
        if not controller.stdout.closed:
            print(controller.communicate()[0])  # shown after a failure


def job_in(machine, partition):
    runs = [run for run in machine.runs() if run["SLURM_JOB_PARTITION"] == partition]
    return runs and runs[0]["SLURM_JOB_ID"]


def test_each_fate_of_a_job_is_its_own_environments(start, machine):
    machine.plan({"spot": "hang-once", "urgent": "hang"})
    settings = """
        queue-minutes = 0.4
        [tool.ampsuite.slurm.cards]
        a100 = { partition = "main", gres = "gpu:a100:1" }
        cheap = { partition = "spot", cpus-per-task = 5 }
        slow = { partition = "urgent" }
        busy = { partition = "closed" }
        typo = { partition = "mian" }
    """
    controller = start(settings, "--torch", "2.4.1")
    slurm("scontrol", "update", f"job={until(lambda: job_in(machine, 'urgent'))}", "TimeLimit=0:01")
    slurm("scontrol", "update", f"job={job_in(machine, 'urgent')}", "EndTime=now+1")
    until(lambda: job_in(machine, "spot"))
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=5", "--output=/dev/null", "--wrap=true")
    output, _ = controller.communicate(timeout=100)

    assert controller.returncode == 2, output
    cards = by_gpu()
    assert (cards["a100"], cards["cheap"]) == ({"ok"}, {"ok"})
    assert "was pre-empted; trying again" in output
    assert "partial" in cards["slow"] and "ran past its time limit" in str(cards["slow"])
    assert "did not start in 0.4 minutes (PartitionDown)" in str(cards["busy"])
    assert "Slurm refused the job" in str(cards["typo"]) and "mian" in str(cards["typo"])
    (on_gpu,) = (run for run in machine.runs() if run["SLURM_JOB_PARTITION"] == "main")
    assert on_gpu["CUDA_VISIBLE_DEVICES"] == "0" and "cuda" in on_gpu["words"]
    assert "2.4.1" in Path("reports/index.html").read_text()
    assert not slurm("squeue", "--noheader", "--states=pending,running")


def test_ctrl_c_cancels_the_jobs_and_the_same_command_resumes(start, machine):
    words = ("", "--torch", "2.4.1,2.5.1", "--sbatch", "partition=spot", "--no-report")
    machine.plan({"2.5.1": "hang"})
    controller = start(*words)
    until(lambda: len(machine.runs()) == 2 and list(Path("reports").glob("runs/*.json")))
    controller.send_signal(signal.SIGINT)
    output, _ = controller.communicate(timeout=60)
    assert controller.returncode == 130, output
    assert output.rindex("installed in") < output.index("sent as job")
    until(lambda: not slurm("squeue", "--noheader"))

    # A controller that dies leaves its job running, and the next one takes it over.
    controller = start(*words)
    until(lambda: len(machine.runs()) == 3)
    controller.kill()
    Path("runs.log.go-on").touch()
    controller = start(*words)
    output, _ = controller.communicate(timeout=60)
    assert controller.returncode == 0, output
    assert sorted(run["torch"] for run in machine.runs()) == ["2.4.1", "2.5.1", "2.5.1"]
    assert {run["SLURM_JOB_PARTITION"] for run in machine.runs()} == {"spot"}
    assert not Path("reports/.slurm").exists()


def test_each_pair_is_a_job_on_its_gpus_nodes(start, machine, monkeypatch):
    seconds = {"2.4.1": {"fused-adam fp32": 2}, "2.5.1": {"fused-adam fp32": 1}}
    monkeypatch.setenv("STAND_IN_TIMES", json.dumps(seconds))
    settings = 'cards.cheap = { partition = "spot" }'
    controller = start(settings, "--torch", "2.4.1,2.5.1", "--no-report")
    output, _ = controller.communicate(timeout=100)
    assert controller.returncode == 0, output
    *_, job = machine.runs()
    assert (job["torch"], job["against"], job["SLURM_JOB_PARTITION"]) == ("2.4.1", "2.5.1", "spot")
    (paired,) = (r for r in map(read_record, find_records(Path("reports/runs"))) if r.comparison)
    assert (paired.environment.runner, paired.comparison.base.runner) == ("cheap", "cheap")
    assert not Path("reports/.slurm").exists()
