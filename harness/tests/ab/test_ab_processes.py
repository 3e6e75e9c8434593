import dataclasses
import itertools
import json
import time

import psutil
import pytest
from filelock import FileLock, Timeout

from ampsuite.errors import UserError
from ampsuite.matrix.ab import compare
from ampsuite.matrix.ab.compare import can_share_gpu, step_workloads
from ampsuite.matrix.ab.experiment import TimingPlan, time_workloads
from ampsuite.matrix.ab.worker import Worker
from ampsuite.runner.device_lock import alone_on, lock_path
from ampsuite.runner.machine import FoundGpu, Placement

# With more than one thread the worker goes by the clock alone, which these tests control.
PLAN = TimingPlan(threads=2)

# Stands for torch. Each wait for the GPU writes down how many steps were queued.
FAKE_GPU = """
import fcntl, types
gpu, queued = open({gpu!r}, "a", buffering=1), 0
def ones(size, device):
    fcntl.flock(gpu, (fcntl.LOCK_EX if {exclusive} else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    return types.SimpleNamespace(item=lambda: 1.0)
def synchronize():
    global queued
    print(queued, file=gpu)
    queued = 0
def get_num_threads(): return 1
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
"""


def test_slower_faster_and_same(sides, step_file):
    file = step_file("""
        print('{"error": "this is only chatter"}')
        def slower(): spend(0.11 if SIDE == "new" else 0.1)
        def faster(): spend(0.05 if SIDE == "new" else 0.1)
        def factory():
            spend(9 if SIDE == "new" else 1)
            return lambda: spend(0.1)
    """)
    workloads = step_workloads([f"{file}:{name}" for name in ("slower", "faster", "factory")])
    rows = time_workloads(*sides, workloads, PLAN)
    assert [row.verdict for row in rows] == ["slower", "faster", "same"]
    assert [row.ratio for row in rows] == pytest.approx([1.1, 0.5, 1.0])
    assert rows[0].new_seconds == pytest.approx([0.11] * 3)


def test_a_clear_verdict_with_a_wide_interval_gets_another_look_in_a_matrix(
    sides, step_file, tmp_path
):
    file = step_file(f"""
        with open({str(tmp_path / "started")!r} + SIDE, "ab", buffering=0) as started:
            started.write(b".")
            drift = 1.1 ** (started.tell() % 3)
        def steady(): spend(0.3 if SIDE == "new" else 0.1)
        def noisy(): spend(drift * (0.3 if SIDE == "new" else 0.1))
    """)
    plan = dataclasses.replace(compare.matrix_plan("cpu"), threads=2)
    rows = time_workloads(*sides, step_workloads([f"{file}:steady", f"{file}:noisy"]), plan)
    assert [(row.verdict, len(row.new_seconds)) for row in rows] == [("slower", 3), ("slower", 6)]


def test_a_matrixs_pair_gets_its_type_of_gpu_and_each_sides_variables(monkeypatch, tmp_path):
    gpus = [FoundGpu("0", "A100", 1)], [[FoundGpu("3", "T4", 1)]]
    monkeypatch.setattr(compare, "place", lambda device: Placement(device, *gpus))
    monkeypatch.setattr(compare, "compare_sides", lambda *arguments: arguments)
    monkeypatch.setattr(compare, "write_record", lambda made, out: calls.append(made))
    monkeypatch.setenv("PYTHONPATH", "of-new")
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", "of-new")
    variables, calls = {"PYTHONPATH": "of-base", "PYTHONPYCACHEPREFIX": None}, []
    request = {"python": "old", "variables": variables, "gpu": "T4", "out": str(tmp_path)}
    request |= {"workloads": ["my net/wide bf16"], "cases": ["ours"]}
    monkeypatch.setattr("sys.argv", ["pair", json.dumps(request)])
    compare.main()
    ((base, new, (order,), _, plan, _),) = calls
    names = ("CUDA_VISIBLE_DEVICES", *variables)
    assert [base.variables.get(name) for name in names] == ["3", "of-base", None]
    assert [new.variables.get(name) for name in names] == ["3", "of-new", "of-new"]
    assert (plan.device, order.request) == ("cuda", ("load_case", "my net/wide", "bf16", "ours"))


def test_fresh_processes_take_turns_in_random_order_under_the_lock(sides, step_file, tmp_path):
    log = tmp_path / "log"
    file = step_file(f"""
        from filelock import FileLock, Timeout
        def step():
            spend(0.125)
            try:
                FileLock({str(lock_path("cpu"))!r}).acquire(timeout=0)
            except Timeout:
                with open({str(log)!r}, "a") as log:
                    log.write(f"{{os.getpid()}} ")
    """)
    time_workloads(*sides, step_workloads([file]), PLAN)
    turns = [int(pid) for pid in log.read_text().split()]
    rounds = [tuple(turns[start : start + 6]) for start in range(len(turns) - 30, len(turns), 6)]
    assert all(len(set(each)) == 6 for each in rounds)
    assert len(set(rounds)) > 1
    assert not any(map(psutil.pid_exists, turns))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "new side: ZeroDivisionError: division by zero (mine.py:11)"),
        ("sys.exit(3)", "new side: SystemExit: 3"),
        ("input()", "new side: EOFError"),
        ("os.kill(os.getpid(), 9)", "new side: the process was killed by signal 9"),
    ],
)
def test_a_failure_is_one_workloads_error(sides, step_file, fault, message):
    file = step_file(f"""
        def broken():
            if SIDE == "new": {fault}
            spend(0.1)
        def step(): spend(0.1)
    """)
    broken, healthy = time_workloads(*sides, step_workloads([f"{file}:broken", file]), PLAN)
    assert (broken.verdict, broken.ratio, healthy.verdict) == ("error", None, "same")
    assert broken.message.startswith(message)


def test_a_workload_that_one_side_cannot_time_leaves_the_next_one_right(sides, step_file):
    file = step_file("""
        from ampsuite.matrix.ab.worker import NotTimed
        def refused():
            if SIDE == "new": raise NotTimed("no fp16 here")
            spend(0.1)
        def step(): spend(0.2 if SIDE == "new" else 0.1)
    """)
    refused, timed = time_workloads(*sides, step_workloads([f"{file}:refused", file]), PLAN)
    assert refused.verdict == "inconclusive"
    assert refused.message == "not timed on the new side: no fp16 here"
    assert timed.ratio == pytest.approx(2)


def test_a_hang_is_an_error(sides, step_file):
    file = step_file("def step(): time.sleep(3600)")
    (row,) = time_workloads(*sides, step_workloads([file]), TimingPlan(timeout=0.5))
    assert row.verdict == "error" and "no answer in 0.5 s" in row.message
    assert not psutil.Process().children()


def test_a_block_of_skipped_steps_is_not_a_timing(monkeypatch):
    clock = iter([0, 1, 10, 15, *itertools.repeat(20, 100)])
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    worker = Worker("cpu", threads=2)
    worker._skipped = iter([1, 0] + [1] * 100).__next__
    assert worker.time_block(0, 1, 0) == 5
    with pytest.raises(UserError, match="steps were skipped"):
        worker.time_block(0, 1, 0)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_gpu_gets_a_stream_of_steps_in_any_compute_mode(sides, step_file, tmp_path, exclusive):
    gpu = tmp_path / "gpu"
    (tmp_path / "torch.py").write_text(FAKE_GPU.format(gpu=str(gpu), exclusive=exclusive))
    for side in sides:
        side.variables["PYTHONPATH"] = str(tmp_path)
    file = step_file("""
        import torch
        torch.ones(1, "cuda")
        def step():
            torch.queued += 1
            spend(0.5 if SIDE == "new" else 0.25)
    """)
    together = can_share_gpu(*sides, TimingPlan("cuda"))
    assert together != exclusive
    (row,) = time_workloads(*sides, step_workloads([file]), TimingPlan("cuda", together=together))
    assert (row.verdict, row.ratio) == ("slower", pytest.approx(2))
    assert gpu.read_text().split().count("8") == 6 * 3  # blocks, with one wait for the GPU each


def test_the_lock_is_for_one_device():
    with alone_on("cuda"):
        with pytest.raises(Timeout):
            FileLock(lock_path("cuda:0")).acquire(timeout=0)
        with alone_on("cuda:1"), alone_on("cpu"):
            pass
    with FileLock(lock_path("cuda"), timeout=0):
        pass
