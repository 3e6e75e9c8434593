"""`ampsuite.watch()`: what it tells, and that it does no harm."""

import contextlib
import gc
import pickle
import sys
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import ampsuite
from ampsuite.diagnose.doctor.checks.scaler_calls import CallOrder
from ampsuite.diagnose.doctor.observe import overhead
from ampsuite.diagnose.doctor.observe.run import Check
from ampsuite.errors import UserError


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def both_ways(function):
    """What the function returns unwatched, and watched."""
    results = []
    for context in (contextlib.nullcontext(), ampsuite.watch(quiet=True)):
        torch.manual_seed(0)
        with context:
            results.append(function())
    return results


def test_a_clean_run_tells_what_it_saw(new_loop, capsys):
    with ampsuite.watch() as diagnosis:
        loop = new_loop(init_scale=2.0**22)
        loop.train(20)
    seen = diagnosis.seen
    assert diagnosis.status == "healthy"
    assert seen.steps_applied == loop.optimizer.state_dict()["state"][0]["step"]
    assert 0 < seen.steps_skipped == 20 - seen.steps_applied
    assert (seen.lowest_scale, seen.highest_scale) == (loop.scaler.get_scale(), 2.0**22)
    assert f"{seen.steps_applied} steps applied" in capsys.readouterr().err


def test_objects_and_imports_from_before_the_watch(new_loop):
    loop = new_loop()
    loop.train(2)
    with ampsuite.watch(quiet=True) as diagnosis:
        line = sys._getframe().f_lineno + 1
        loop.train(after_backward=lambda: clip_grad_norm_(loop.model.parameters(), 2.0))
    (finding,) = diagnosis.findings
    assert (finding.cause, finding.file, finding.line) == ("clip-before-unscale", __file__, line)
    assert (finding.step, finding.count) == (1, 6)
    assert "multiplied by 1024, so your limit of 2 acted as 0.002" in finding.evidence


def test_everything_is_put_back_even_after_an_error(new_loop):
    new_loop().train(1)  # torch patches itself on first use
    owners = (torch, torch.autograd, torch.nn.utils, torch.Tensor, nn.Module, nn.Parameter)
    owners += (torch.amp.GradScaler, torch.optim.Optimizer, torch.optim.lr_scheduler.StepLR)
    before = [dict(vars(owner)) for owner in (*owners, sys.modules[__name__])]
    with pytest.raises(ZeroDivisionError), ampsuite.watch(quiet=True) as diagnosis:
        new_loop().train(after_backward=lambda: 1 / 0)
    for owner, old in zip((*owners, sys.modules[__name__]), before, strict=True):
        assert [name for name, value in vars(owner).items() if old.get(name) is not value] == []
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert diagnosis.status == "unexplained-crash"


def test_results_and_random_state_are_bit_identical(new_loop):
    def run():
        loop = new_loop(init_scale=2.0**20)
        for step in range(12):  # with skips and an overflow, so that the costly checks run too
            loop.step(loop.clip, gain=1e6 if step == 7 else 1.0)
        return [*loop.model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, *both_ways(run)))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare `raise` restores the frames")
def test_a_caught_traceback_is_untouched():
    def run():
        texts = []
        for fail in (
            lambda: nn.Sequential(nn.LayerNorm(3))(torch.ones(2)),
            lambda: torch.ones(2).backward(),
            lambda: torch.ones(2) @ torch.ones(3),
            lambda: torch.amp.GradScaler("cpu").update(),
        ):
            try:
                fail()
            except (RuntimeError, AssertionError):
                texts.append(traceback.format_exc())
        return texts

    plain, watched = both_ways(run)
    assert len(plain) == 4
    assert watched == plain


def test_warnings_name_the_same_lines():
    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
            torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
            nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))
            torch.tensor(torch.ones(1))
        return [(each.filename, each.lineno) for each in caught]

    plain, watched = both_ways(run)
    assert len(plain) == 3
    assert watched == plain


def test_transforms_devices_and_pickling_work_as_before():
    def run():
        model = nn.Linear(2, 1)
        jacobian = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(60, 2))
        with torch.device("meta"):
            model(torch.ones(2, device="cpu")).sum().backward()
            device = torch.ones(1).device.type
        loader = pickle.loads(pickle.dumps(torch.load))
        return jacobian.tolist(), device, torch.ones(1).device.type, loader is torch.load

    plain, watched = both_ways(run)
    assert watched == plain


def test_a_fault_of_its_own_does_not_stop_the_training(new_loop, monkeypatch):
    monkeypatch.setattr(CallOrder, "on_step_begins", lambda self, step: 1 / 0)
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.train(60, after_backward=loop.clip)
    assert loop.optimizer.state_dict()["state"][0]["step"] == 60
    assert causes(diagnosis) == ["clip-before-unscale"]
    assert "ZeroDivisionError" in diagnosis.notes[0]


@pytest.mark.parametrize(
    "typo",
    [
        lambda check, step: check.run.events.on_step_beginz(step),
        lambda check, step: check.run.report("double-stepp", step.site, ""),
    ],
    ids=["event", "cause"],
)
def test_a_typo_in_a_check_is_not_called_healthy(new_loop, monkeypatch, typo):
    monkeypatch.setattr(CallOrder, "on_step_begins", typo)
    with ampsuite.watch(quiet=True) as diagnosis:
        new_loop().train(1)
    assert diagnosis.status == "doctor-failed"


def test_a_check_cannot_listen_for_what_never_comes():
    with pytest.raises(TypeError, match="on_step_begin is no event"):
        type("Mistyped", (Check,), {"on_step_begin": lambda self, step: None})
    known = {
        name.strip("_") for owner in (torch, torch.Tensor, nn.functional) for name in dir(owner)
    }
    assert {name for check in Check.__subclasses__() for name in check.OPS} <= known


@pytest.mark.skipif(torch.cuda.is_available(), reason="the scaler stays enabled")
@pytest.mark.filterwarnings("ignore")
def test_a_scaler_that_disabled_itself_is_not_called_healthy(new_loop):
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.scaler = torch.cuda.amp.GradScaler()
        loop.train()
    assert diagnosis.status == "scaler-disabled"


def test_max_steps_and_ignore(new_loop):
    with ampsuite.watch(max_steps=3, ignore=["clip-before-unscale"], quiet=True) as diagnosis:
        loop = new_loop()
        loop.train(50, after_backward=loop.clip)
    assert loop.optimizer.state_dict()["state"][0]["step"] == 3
    assert (diagnosis.findings, diagnosis.ignored) == ([], ["clip-before-unscale"])
    with (
        pytest.raises(UserError, match="did you mean underflow"),
        ampsuite.watch(ignore="underflw"),
    ):
        pass


def test_a_consequence_hangs_under_its_cause(new_loop):
    with ampsuite.watch(quiet=True) as diagnosis:
        new_loop().train(30, gain=float("nan"))
    assert causes(diagnosis) == ["nonfinite-input", "scale-collapse"]
    assert diagnosis.findings[1].consequence_of == "nonfinite-input"


def test_a_run_too_costly_to_trace_still_names_the_module(new_loop, monkeypatch):
    monkeypatch.setattr(overhead, "_OP_COST", 1.0)
    with ampsuite.watch(quiet=True) as diagnosis:
        loop = new_loop()
        loop.train(10)
        assert not torch.overrides.has_torch_function((torch.ones(1),))
        loop.step(gain=1e6)
        loop.train(10)
    (finding,) = diagnosis.findings
    assert (finding.cause, finding.step) == ("forward-overflow", 11)
    assert "`0` (Linear)" in finding.evidence


def test_a_model_that_is_let_go_is_freed(new_loop):
    with ampsuite.watch(quiet=True):
        loop = new_loop()
        loop.train()
        weight = weakref.ref(loop.model[0].weight)
        del loop
        gc.collect()
        assert weight() is None


def test_nothing_accumulates(new_loop):
    def objects_after(steps):
        loop.train(steps)
        gc.collect()
        return len(gc.get_objects())

    with ampsuite.watch(quiet=True):
        loop = new_loop()
        settled = objects_after(60)
        assert objects_after(300) - settled < 100
