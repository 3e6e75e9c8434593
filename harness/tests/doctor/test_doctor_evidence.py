"""What a diagnosis says beyond its cause and its line."""

import contextlib

import pytest
import torch
from torch import nn

import ampsuite
from ampsuite.diagnose.doctor.diagnosis import Diagnosis, Seen, render


def diagnose(work):
    with contextlib.suppress(RuntimeError, TypeError), ampsuite.watch(quiet=True) as diagnosis:
        work()
    assert not diagnosis.own_faults, diagnosis.notes
    return diagnosis


def test_a_mismatch_tells_each_operands_source_and_the_cast():
    def assign():
        boxes = torch.ones(2)
        with torch.autocast("cpu", torch.float16):
            targets = torch.zeros_like(nn.Linear(3, 4)(torch.ones(3)))
            targets[torch.arange(2)] = boxes

    (finding,) = diagnose(assign).findings
    here = "test_doctor_evidence.py"
    assert f"`targets` is fp16: `zeros_like` at {here}:{finding.line - 1}" in finding.evidence
    assert f"`boxes` is fp32: `ones` at {here}:{finding.line - 3}" in finding.evidence
    assert "never casts an assignment" in finding.evidence
    assert finding.fix.startswith("Cast `boxes` with `.to(torch.float16)`")
    assert finding.scenario == "dtype-mismatch:indexed-assignment"


def test_on_any_torch_a_cast_model_is_told_from_its_input():
    (finding,) = diagnose(lambda: nn.Linear(3, 4).bfloat16()(torch.ones(2, 3))).findings
    assert finding.cause == "dtype-mismatch"
    assert f"is bf16: it was cast at test_doctor_evidence.py:{finding.line}" in finding.evidence


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.ones(2, 3).bfloat16() + torch.ones(4, 5),
        lambda: torch.ones(2, requires_grad=True).half().numpy(),
    ],
    ids=["shapes", "graph"],
)
def test_an_error_that_no_cast_fixes_is_not_laid_on_dtypes(work):
    assert diagnose(work).status == "unexplained-crash"


@pytest.mark.parametrize(("is_on", "cause"), [(True, "torch-bug"), (False, "dtype-mismatch")])
def test_a_bug_of_torchs_is_not_the_scripts_fault(is_on, cause):
    def pool():
        with torch.autocast("cpu", enabled=is_on):
            bag, weights = nn.EmbeddingBag(4, 2, mode="sum"), torch.ones(1, 2).bfloat16()
            bag(torch.tensor([[0, 1]]), per_sample_weights=weights)

    (finding,) = diagnose(pool).findings
    assert finding.cause == cause
    assert ("embedding-bag-learned-weights" in finding.fix) == is_on


def test_a_name_that_this_torch_lacks_is_dated(monkeypatch):
    monkeypatch.delattr(torch.amp, "GradScaler")
    with pytest.raises(AttributeError), ampsuite.watch(quiet=True) as diagnosis:
        torch.amp.GradScaler("cpu")
    (finding,) = diagnosis.findings
    assert finding.cause == "torch-too-old" and "2.3" in finding.evidence


def test_autocast_is_not_blamed_where_it_is_off():
    (finding,) = diagnose(lambda: torch.arange(2000).bfloat16()).findings
    assert finding.cause == "precision-loss" and "autocast" not in finding.fix


def test_a_crash_before_the_scalers_first_use_is_not_called_unscaled(new_loop):
    text = render(diagnose(lambda: new_loop().model(torch.ones(3))))
    assert "scaled nothing" in " ".join(text.split()) and "no loss scaling" not in text


@pytest.mark.parametrize("precisions", [[], ["fp16"]])
def test_the_headline_says_if_autocast_was_never_on(precisions):
    seen = Seen(steps_applied=3, backward_passes=3, precisions=precisions)
    headline = render(Diagnosis(seen=seen)).splitlines()[0]
    assert "no fault found" in headline and ("never on" in headline) == (not precisions)


def test_a_run_that_keeps_skipping_is_not_called_healthy(new_loop):
    def train():
        loop = new_loop()
        loop.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=1)
        loop.train(24)

    assert diagnose(train).status == "many-skips"
    assert Diagnosis(seen=Seen(14, 6, skipped_at_start=6)).status == "healthy"
