"""The path for a GPU, with CPU tensors standing in for the GPU's. No GPU has run these."""

import itertools
import multiprocessing
import os
import types
import weakref

import pytest
import torch

import ampsuite
from ampsuite.compat.cuda import answering_as
from ampsuite.diagnose.doctor.checks import autocast
from ampsuite.diagnose.doctor.observe import overhead


@pytest.mark.parametrize("fused", [False, True])
def test_a_healthy_step_never_waits_for_the_gpu(gpu, new_loop, fused):
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop(fused=fused)
        loop.train(12, after_backward=lambda: (loop.scaler.unscale_(loop.optimizer), loop.clip()))
        assert gpu.waits == []
    assert gpu.copies > 12
    assert (diagnosis.status, diagnosis.seen.steps_applied, diagnosis.notes) == ("healthy", 12, [])


def test_nor_does_one_without_a_scaler(gpu, new_loop):
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.scaler = torch.amp.GradScaler("cpu", enabled=False)
        loop.train(12)
        assert gpu.waits == []
    assert (diagnosis.status, diagnosis.notes) == ("healthy", [])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("gain", "cause"), [(1e6, "forward-overflow"), (float("nan"), "nonfinite-input")]
)
def test_a_single_bad_batch_is_traced_from_values_that_arrive_late(
    gpu, new_loop, fused, gain, cause
):
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop(fused=fused)
        for step in range(1, 15):
            loop.step(gain=gain if step == 6 else 1.0)
    assert [(each.cause, each.step) for each in diagnosis.findings] == [(cause, 6)]
    assert diagnosis.seen.steps_skipped == 1


def test_a_script_that_gives_up_on_a_loss_that_it_tested_on_the_gpu(gpu, new_loop):
    with pytest.raises(SystemExit), ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.train(3)
        if not loop.model(torch.full((8,), torch.nan)).sum().isfinite():
            raise SystemExit(3)
    assert [each.cause for each in diagnosis.findings] == ["nonfinite-input"]


def test_clipping_is_judged_from_values_that_arrive_late(gpu, new_loop):
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.train(after_backward=loop.clip)
        assert gpu.waits == []
    assert [(each.cause, each.step) for each in diagnosis.findings] == [("clip-before-unscale", 1)]


@pytest.mark.parametrize(
    ("capability", "built_for", "dtype", "wanted"),
    [
        ((3, 7), ["sm_37"], torch.float16, ["no-native-precision"]),
        ((7, 0), ["sm_70"], torch.bfloat16, ["no-native-precision"]),
        ((7, 0), ["sm_75", "sm_80"], torch.float16, ["gpu-unsupported"]),
        ((8, 9), ["sm_86"], torch.bfloat16, []),
    ],
)
def test_the_gpu_is_asked_about(monkeypatch, capability, built_for, dtype, wanted):
    monkeypatch.setattr(autocast, "is_on_nvidia", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    model, inputs = torch.nn.Linear(1, 1), torch.ones(1)
    with (
        ampsuite.watch(quiet=True) as diagnosis,
        torch.autocast("cpu", dtype),
        answering_as("a GPU", capability),
    ):
        model(inputs)
    assert [each.cause for each in diagnosis.findings] == wanted


def test_a_forked_worker_frees_no_event_and_no_pinned_tensor(gpu, new_loop, monkeypatch):
    """Either would call into CUDA, which aborts a forked child."""
    parent, touched = os.getpid(), multiprocessing.get_context("fork").Value("i", 0)

    def touch(*_):
        touched.value += os.getpid() != parent
        return False

    def start_copy(tensor):
        event, host = gpu.start_copy(tensor)
        event.query = touch  # so it is still pending at the fork
        for each in (event, host):
            weakref.finalize(each, touch)
        return event, host

    monkeypatch.setattr(overhead, "start_copy", start_copy)
    with ampsuite.watch(quiet=True):
        new_loop().train(2)
        pinned_batch = torch.ones(2)
        weakref.finalize(pinned_batch, touch)
        pinned_batch.to(torch.float16)
        del pinned_batch
        transform = torch.nn.ReLU()
        loader = torch.utils.data.DataLoader(
            [1.0],
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=lambda _: max(transform(torch.ones(1)).item() for _ in range(2000)),
        )
        assert list(loader) == [1.0]
    assert touched.value == 0


class FakeGraph:
    """Like a real one, it fills the gradients without a change to their version counters."""

    def __init__(self, model):
        self._grads = [param.grad.numpy() for param in model.parameters()]

    def replay(self):
        for grad in self._grads:
            grad[...] = 0.25


def replay_loop(loop, steps_a_replay, with_scaler):
    loop.train(3)
    graph = FakeGraph(loop.model)
    for _ in range(8):
        graph.replay()
        for _ in range(steps_a_replay):
            if with_scaler:
                loop.scaler.step(loop.optimizer)
                loop.scaler.update()
            else:
                loop.optimizer.step()


@pytest.mark.parametrize("with_scaler", [False, True])
@pytest.mark.parametrize(("steps_a_replay", "wanted"), [(1, []), (2, ["double-step"])])
def test_a_graphs_replay_counts_as_a_backward_pass(
    gpu, new_loop, monkeypatch, with_scaler, steps_a_replay, wanted
):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    with ampsuite.watch(quiet=True) as diagnosis:
        replay_loop(new_loop(), steps_a_replay, with_scaler)
    assert [each.cause for each in diagnosis.findings] == wanted
    assert diagnosis.seen.steps_applied == 3 + 8
    assert "CUDA graph" in diagnosis.notes[0]


def test_the_doctor_adds_no_op_to_a_graph_under_capture(new_loop, monkeypatch):
    def ops_of_a_pass():
        with torch.profiler.profile() as profile, monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            with torch.autocast("cpu", torch.float16):
                torch.nn.Linear(8, 8)(torch.ones(8, 8)).float().sum().backward()
        return [event.name for event in profile.events()]

    with ampsuite.watch(quiet=True):
        watched = ops_of_a_pass()
    assert watched == ops_of_a_pass()


@pytest.mark.parametrize(("seconds", "traced"), [(0.04, True), (0.1, False), (1.0, True)])
def test_the_budget_holds_a_long_step_to_its_share(monkeypatch, seconds, traced):
    clock = itertools.count(step=seconds)
    monkeypatch.setattr(overhead, "time", types.SimpleNamespace(thread_time=clock.__next__))
    spent = overhead.Budget()
    for step in range(5):
        spent.op_calls = 200
        spent.next_step(step, host_bytes=0)
    assert spent.traces_ops == traced


def test_the_budget_counts_a_backward_pass_on_another_thread(monkeypatch):
    clock = {"wall": 0.0, "process": 0.0}

    def on_the_gpus_thread(grad):
        clock.update({name: now + 1.0 for name, now in clock.items()})

    monkeypatch.setattr(overhead.Clocks, "now", lambda: overhead.Clocks(**clock, thread=0.0))
    monkeypatch.setattr(overhead, "_OP_COST", 0.002)  # too much for the calling thread alone
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(on_the_gpus_thread)
    optimizer = torch.optim.SGD([weight], 0.1)
    with ampsuite.watch(quiet=True):
        for _ in range(6):
            optimizer.zero_grad()
            (weight * 2).abs().neg().sum().backward()
            optimizer.step()
        assert torch.overrides.has_torch_function((torch.ones(1),))
