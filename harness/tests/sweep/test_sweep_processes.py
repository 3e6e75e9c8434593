"""Whole sweeps of a few subjects, and the pool that they run in."""

import os
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass

import torch

from ampsuite import sweep
from ampsuite.compat.state import switches_restored
from ampsuite.sweep import pool, source
from ampsuite.sweep.observe import execute
from ampsuite.sweep.subjects.model import call, x
from ampsuite.sweep.trial import EAGER, SweepTrial

# The sweep's process imports this before anything else.
SPOILED = """
import os, signal, sys, torch
sys.modules["expecttest"] = None
original = torch.einsum
def einsum(*args):
    if (torch.eye(1) @ torch.eye(1)).dtype != torch.float32:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args)
torch.einsum = einsum
marker = __file__ + ".died"
def dies_once(a, *_):
    if (torch.eye(1) @ torch.eye(1)).dtype != torch.float32 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return a + 1
torch.conv_tbc = dies_once
"""

# As CUDA does: the kernel's own call returns, and every later one raises.
FAILING_KERNEL = """
import os, sys, torch
sys.modules["expecttest"] = None
assert os.environ["CUDA_VISIBLE_DEVICES"] == "", "a sweep of the CPU sees the GPU"
failed, original = [], torch.einsum
def einsum(*args):
    if (torch.eye(1) @ torch.eye(1)).dtype != torch.float32:
        failed.append(True)
    return original(*args)
def synchronize():
    if failed:
        raise RuntimeError("CUDA error: device-side assert triggered\\nFor debugging consider")
torch.einsum, torch.cuda.synchronize = einsum, synchronize
torch.cuda.is_initialized = lambda: bool(failed)
"""


@dataclass
class Nap:
    seconds: float

    def __call__(self, announce):
        announce("napping", 1 if self.seconds else 0)
        time.sleep(self.seconds)
        return os.environ["WORKER"]

    def after(self, death):
        return death


def test_a_job_that_hangs_costs_only_itself():
    results = list(pool.results(deque([[Nap(0), Nap(60), Nap(0)]]), [{"WORKER": "first"}]))
    assert results == ["first", pool.Death(None, "napping"), "first"]


def test_a_crash_that_recurs_is_a_finding_and_missing_tables_are_not_green(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SPOILED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = sweep.run(["eager"], selection="torch.einsum,torch.sum,torch.conv_tbc", known=tmp_path)
    [finding], [problem] = result.findings, result.problems
    assert finding.id == "eager-crash-einsum"
    assert result.way_of(finding) == "eager" and "eager-inference_mode" in result.ways
    assert {"torch.sum", "torch.conv_tbc"} <= result.facts.keys()
    assert result.passed_over["its process died or hung once, and not on a second try"] == 1
    assert "sample tables cannot be imported" in problem and not result.ok
    script = sweep.script(finding.id, [result])
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 1


def test_a_failed_kernel_is_a_crash_that_spoils_no_later_job(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAILING_KERNEL)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    result = sweep.run(["eager"], selection="torch.einsum,torch.sum,torch.conv_tbc", known=tmp_path)
    [finding] = result.findings
    assert finding.id == "eager-crash-einsum" and "device-side assert" in finding.detail
    assert {"torch.sum", "torch.conv_tbc"} <= result.facts.keys() and len(result.problems) == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ran = subprocess.run([sys.executable, "-c", finding.script], capture_output=True, text=True)
    assert ran.returncode == 1 and "a kernel fails: CUDA error" in ran.stderr


def test_an_error_of_the_sweeps_own_is_named_and_is_no_crash():
    broken, after = pool.results(deque([[Nap(-1), Nap(0)]]), [{"WORKER": "first"}])
    assert "ValueError" in broken.ending and not broken.is_crash and after == "first"


def test_a_trial_on_a_gpu_turns_tf32_off():
    trial = SweepTrial(call("a", x(2)), EAGER, "cuda", torch.float16, (torch.float32,))
    with switches_restored():
        torch.set_float32_matmul_precision("high")
        execute(source.parts(trial))
        assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
