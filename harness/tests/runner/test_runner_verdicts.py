"""Every verdict, from real forms on real torch."""

import os
import warnings

import pytest
import torch

from ampsuite.case import run as run_module
from ampsuite.compat.api import autocast_state
from ampsuite.runner.execute import execute
from ampsuite.runner.loading import trials

FORMS = """
def stale(run, **scaler):
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(torch.nn.Linear(1, 1)), run.scaler(**scaler))

def idles(run):
    yield from stale(run, enabled=False)

def crawls(run):
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model, 0.002 if run.scaling else 0.05), run.scaler())

def learns_nothing(run):
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model, 1e-5), run.scaler())

def pretends(run):
    def step():
        raise AssertionError("No inf checks were recorded for this optimizer.")
    yield step()

def exhausts_memory(run):
    yield torch.empty(2**50)

def fails(run):
    run.check("two", 1, 2)

def checks_nothing(run):
    pass

def raises(text):
    def form(run):
        yield torch._assert(False, text)
    return form

def slips(run):
    yield from trains(run, "one too many")

def forgets_to_yield(run):
    list(trains(run))

def yields_floats(run):
    yield from map(float, trains(run))

BUSY = raises("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
ILLEGAL = "an illegal memory access"
RAISES, SILENT = symptoms.NO_CHECKS_FOR_OPTIMIZER, symptoms.NO_WEIGHT_MOVES

def scenario(broken, fixed, expect, **options):
    return Scenario("s", broken, fixed, cause="params-frozen", expect=expect, **options)
"""


@pytest.fixture
def judge(project):
    def judge(scenario):
        path = project.add("one", f"{FORMS}\nCASE = case({scenario})")
        return execute(trials(path)[0], "cpu")

    return judge


@pytest.mark.parametrize(
    ("scenario", "verdict", "told"),
    [
        ("scenario(stale, trains, RAISES)", "reproduced", "No inf checks"),
        ("scenario(idles, trains, SILENT)", "reproduced", "0 of 32 steps applied"),
        ("scenario(trains, trains, CORRECT)", "absent", "32 of 32"),
        ("Control('s', trains)", "absent", "trains"),
        ("Invariant('s', holds)", "absent", "1 checks held"),
        ("Control('s', trains, needs=[needs.cuda])", "unsupported", "CUDA GPU"),
        ("Control('s', trains, needs=[needs.Library('nowhere')])", "unsupported", "not installed"),
        ("Control('s', trains, card=ANY_CARD)", "unsupported", "--gpu"),
        ("scenario(trains, trains, RAISES)", "vanished", "the broken version trains"),
        ("scenario(trains, trains, SILENT)", "vanished", "the broken version trains"),
        ("scenario(stale, trains, CORRECT)", "regressed", "No inf checks"),
        ("scenario(idles, trains, {'1.13': SILENT, '2.0': CORRECT})", "regressed", "no weight"),
        ("Control('s', crawls)", "regressed", "reference run"),
        ("Invariant('s', fails)", "regressed", "two"),
        ("scenario(stale, trains, SILENT)", "changed", "No inf checks"),
        ("scenario(idles, trains, RAISES)", "changed", "0 of 32"),
        ("scenario(stale, trains, symptoms.NO_CHECKS_BEFORE_UPDATE)", "changed", "for this"),
        ("scenario(stale, trains, Raises(ValueError, 'No inf', 'step'))", "changed", "Assertion"),
        ("scenario(stale, trains, Raises(AssertionError, 'No inf', 'f'))", "changed", "step()"),
        ("scenario(stale, trains, Raises(AssertionError, '', 'step'))", "changed", "No inf"),
        ("scenario(pretends, trains, RAISES)", "changed", "No inf checks"),
        ("scenario(stale, stale, RAISES)", "fix-broken", "No inf checks"),
        ("scenario(stale, idles, RAISES)", "fix-broken", "0 of 32"),
        ("scenario(stale, crawls, RAISES)", "fix-broken", "reference run"),
        ("scenario(stale, learns_nothing, RAISES)", "error", "reference does not learn"),
        ("scenario(exhausts_memory, trains, RAISES)", "error", "allocate"),
        ("scenario(BUSY, trains, CORRECT)", "error", "busy"),
        ("scenario(stale, BUSY, RAISES)", "error", "busy"),
        ("Control('s', trains, twin=raises('device-side assert'))", "error", "assert"),
        (
            "scenario(raises(ILLEGAL), trains, Raises(AssertionError, ILLEGAL, '_assert'))",
            "reproduced",
            "illegal",
        ),
        ("Control('s', slips)", "error", "TypeError"),
        ("Invariant('s', lambda run: run.chek())", "error", "AttributeError"),
        ("Invariant('s', lambda run: torch.ones(1).bfloat16().numpy())", "regressed", "TypeError"),
        ("Control('s', forgets_to_yield)", "error", "yields no loss"),
        ("Control('s', yields_floats)", "error", "one-element tensor"),
        ("Invariant('s', checks_nothing)", "error", "no check"),
    ],
)
def test_verdict(judge, scenario, verdict, told):
    result = judge(scenario)
    assert (result.verdict, told in result.message) == (verdict, True), result.message
    assert result.ok == (verdict in ("reproduced", "absent", "unsupported"))


def test_a_failure_is_recorded_as_data(judge):
    raised = judge("scenario(stale, trains, RAISES)").raised
    assert (raised.type, raised.function, raised.text[:6]) == ("AssertionError", "step", "No inf")


def test_so_is_a_symptom(judge):
    result = judge("Control('s', crawls)")
    assert (result.raised, result.symptom) == (None, "its loss ends away from the reference run's")


def test_a_newer_release_inherits_the_newest_expectation(judge):
    expect = "{'1.0': CORRECT, '1.5': RAISES, '99.0': CORRECT}"
    assert judge(f"scenario(stale, trains, {expect})").verdict == "reproduced"


def test_an_expectation_that_needs_a_gpu_is_unverified(judge):
    assert judge("scenario(stale, trains, RAISES, needs=[needs.cuda])").unverified


def test_so_is_one_that_differs_on_a_gpu(judge):
    assert judge("scenario(stale, trains, RAISES, on_cuda=CORRECT)").unverified


def test_a_profile_is_emulated_evidence(judge):
    assert judge("Control('s', trains, card='k80')").evidence == "emulated"


@pytest.mark.parametrize("scenario", ["Control('s', trains)", "scenario(idles, trains, SILENT)"])
def test_a_disabled_scaler_cannot_pass(judge, monkeypatch, scenario):
    real = run_module.grad_scaler
    monkeypatch.setattr(run_module, "grad_scaler", lambda device, **_: real(device, enabled=False))
    result = judge(scenario)
    assert (result.verdict, "disabled itself" in result.message) == ("error", True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the scaler disables itself without a card")
def test_nor_can_one_that_a_case_builds_for_itself(project):
    path = project.add(
        "own",
        """
        def own(run):
            model, batches = regression(run)
            yield from train(run, model, batches, sgd(model), torch.cuda.amp.GradScaler())
        CASE = case(Control("s", own))
        """,
    )
    assert execute(trials(path)[0], "cpu").verdict == "error"


def test_nothing_leaks_out_of_a_form(project):
    path = project.add(
        "leaky",
        """
        def leaks(run):
            torch.autocast("cpu", dtype=torch.float16, cache_enabled=False).__enter__()
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
            torch.use_deterministic_algorithms(True)
            os.environ["LEAKED"] = "1"
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            run.note(drawn=torch.rand(()))
            holds(run)
        CASE = case(Invariant("s", leaks))
        """,
    )

    def state():
        depth = torch.autocast_increment_nesting()
        torch.autocast_decrement_nesting()
        return [
            *(autocast_state("cpu"), depth, torch.is_autocast_cache_enabled()),
            *(torch.is_grad_enabled(), torch.get_default_dtype(), list(warnings.filters)),
            *(torch.are_deterministic_algorithms_enabled(), torch.distributed.is_initialized()),
            os.environ.get("LEAKED"),
        ]

    before = state()
    first, second = (execute(trials(path)[0], "cpu") for _ in range(2))
    assert first.verdict == "absent", first.message
    assert state() == before
    assert first.notes == second.notes
