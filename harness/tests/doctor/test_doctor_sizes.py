"""The diagnosis of a pass that does not fit in the op log."""

import sys
import weakref

import pytest
import torch
from torch import nn

import ampsuite
from ampsuite.diagnose.doctor.observe import op_log, overhead


class Deep(nn.Module):
    """Its faults lie in the first lines, which an overfull op log drops first."""

    def __init__(self, depth):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))
        self.depth, self.fault = depth, None
        self.lines = {}

    def at(self, cause, value, broken):
        self.lines[cause] = sys._getframe(1).f_lineno
        return broken if self.fault == cause else value

    def forward(self, x):
        x = (x * self.gain).half()
        x = self.at("graph-detached", lambda: x, lambda: x.detach())()
        x = x * self.at("forward-overflow", 1.0, 6e4)
        x = x + (x * 0).add(self.at("underflow", 1.0, 1e-12)).rsqrt()
        for _ in range(self.depth):
            x = x * 0.5
        return x.float().mean()


def first_finding(cause, bad_steps, rows=8, depth=40, steps=9):
    model, inputs = Deep(depth), torch.full((rows, 8), 2.0)
    spoilt = inputs.clone()
    spoilt[-1, -1] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    with ampsuite.watch(quiet=True) as diagnosis:
        for step in range(1, steps + 1):
            model.fault = cause if step in bad_steps else None
            batch = spoilt if model.fault == "nonfinite-input" else inputs
            if model.fault == "nonfinite-weights":
                model.gain.data[0] = torch.inf
            optimizer.zero_grad()
            loss, call = model(batch), sys._getframe().f_lineno
            try:
                scaler.scale(loss).backward()
            except RuntimeError:
                break
            scaler.step(optimizer)
            scaler.update()
    assert not diagnosis.own_faults, diagnosis.notes
    first = diagnosis.findings[0]
    places = {model.lines.get(cause): "the op", call: "the call"}
    return first.cause, places.get(first.line)


PLACES = {
    "nonfinite-input": "the call",
    "nonfinite-weights": "the call",
    "forward-overflow": "the op",
    "underflow": "the op",
    "graph-detached": "the op",
}


@pytest.mark.parametrize("most_bytes", [0, 2000, op_log.MOST_BYTES])
@pytest.mark.parametrize("cause", PLACES)
def test_one_bad_step_gets_the_same_answer_at_any_size(monkeypatch, cause, most_bytes):
    monkeypatch.setattr(op_log, "MOST_BYTES", most_bytes)
    assert first_finding(cause, [6]) == (cause, PLACES[cause])


@pytest.mark.parametrize("cause", ["nonfinite-input", "forward-overflow"])
def test_with_activations_of_16_megabytes(cause):
    assert first_finding(cause, [1], rows=2**20, depth=10, steps=1) == (cause, PLACES[cause])


def test_with_more_ops_than_the_trail_holds():
    assert first_finding("nonfinite-input", [1], depth=4200, steps=1)[0] == "nonfinite-input"


@pytest.mark.parametrize("cause", ["nonfinite-input", "nonfinite-weights", "forward-overflow"])
@pytest.mark.parametrize("op_cost", [0.0, 1.0], ids=["ops", "modules"])
def test_on_a_gpu_one_bad_step_gets_its_cause(gpu, monkeypatch, cause, op_cost):
    monkeypatch.setattr(op_log, "MOST_BYTES", 0)
    monkeypatch.setattr(overhead, "_OP_COST", op_cost)
    assert first_finding(cause, [6]) == (cause, "the call")


@pytest.mark.parametrize(
    ("cause", "bad_steps"),
    [*((cause, [1]) for cause in PLACES), ("forward-overflow", [6, 8]), ("underflow", [6, 8])],
)
def test_on_a_gpu_a_fault_that_is_early_or_recurs_gets_its_line(gpu, monkeypatch, cause, bad_steps):
    monkeypatch.setattr(op_log, "MOST_BYTES", 0)
    assert first_finding(cause, bad_steps) == (cause, PLACES[cause])


def test_after_the_first_few_a_large_healthy_step_never_waits(gpu, new_loop, monkeypatch):
    monkeypatch.setattr(op_log, "MOST_BYTES", 0)
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.train(4)
        gpu.waits.clear()
        loop.train()
        assert gpu.waits == []
    assert diagnosis.status == "healthy"


def test_a_long_pass_is_not_kept_whole(monkeypatch):
    monkeypatch.setattr(op_log, "MOST_BYTES", 0)
    with ampsuite.watch(quiet=True):
        x, made = torch.full((8,), torch.nan), []
        for _ in range(200):
            x = x + 1
            made.append(weakref.ref(x))
        assert sum(each() is not None for each in made) < 32
