"""What changes on a GPU, with the CPU standing in for one."""

import contextlib
import dataclasses
import sys

import pytest
import torch

from ampsuite.case import Run, needs
from ampsuite.common.gpus import PROFILES
from ampsuite.common.paths import cases_root
from ampsuite.compat.api import at_least
from ampsuite.runner import execute, machine, observe
from ampsuite.runner.loading import all_trials, module_of, trials

TRIALS = {trial.id: trial for trial in all_trials()}


def as_if_on_a_gpu(trial, used_it=True):
    """Runs on the CPU, and is judged as a GPU's run would be."""
    made = execute.attempt(trial, "cpu")
    made.run.device = "cuda"
    for trace in made.traces.values():
        trace.used_the_gpu = used_it
    return made


@pytest.mark.parametrize(
    ("lost", "told"),
    [("torch.amp.GradScaler", "scaler's state differs"), ("torch.optim.SGD", "weights differ")],
)
def test_a_resume_that_loses_state_is_red_on_a_gpu_too(monkeypatch, lost, told):
    monkeypatch.setattr(f"{lost}.load_state_dict", lambda *_: None)
    made = as_if_on_a_gpu(TRIALS["resume-from-checkpoint[correct-resume-sgd]"])
    made.traces["fixed"].losses = made.traces["reference"].losses  # which would give it away sooner
    result = made.result()
    assert (result.verdict, told in result.message) == ("regressed", True), result.message


def test_only_equal_bits_are_waived_and_the_result_says_so():
    made = as_if_on_a_gpu(TRIALS["resume-from-checkpoint[correct-resume-sgd]"])
    made.traces["fixed"].weights *= 1 + 1e-6
    assert (made.result().verdict, "weights held to" in made.result().notes) == ("absent", True)
    made.run.device = "cpu"
    assert made.result().verdict == "regressed"


def test_what_concerns_the_cpu_runs_there():
    about_the_cpu = [t for t in TRIALS.values() if needs.cpu in t.needs]
    assert TRIALS["cuda-cast-policy[handled-ops]"] in about_the_cpu
    assert {execute.new_run(trial, "cuda").device for trial in about_the_cpu} == {"cpu"}
    result = execute.execute(TRIALS["prelu-under-autocast[after-linear]"], "cuda")
    assert (result.verdict, result.evidence) == ("absent", "cpu")


def test_so_do_ranks_where_a_gpu_admits_one_process(monkeypatch):
    trial = TRIALS["ddp-ranks-agree[two-ranks]"]
    assert execute.device_for(trial, "cuda") == "cuda"
    placement = machine.Placement("cuda", [machine.FoundGpu("0", "T4", 1)], exclusive=True)
    for name, value in placement.variables(0).items():
        monkeypatch.setenv(name, value)
    assert execute.device_for(trial, "cuda") == "cpu"


@pytest.mark.parametrize(
    ("expected", "used_it", "evidence", "unverified"),
    [
        ("CORRECT", True, "gpu", False),
        ("CORRECT", False, "cpu", True),
        ("symptoms.NO_WEIGHT_MOVES", True, "gpu", True),
    ],
)
def test_only_a_gpu_that_was_used_and_agreed_verifies(
    project, expected, used_it, evidence, unverified
):
    scenario = f"Scenario('s', trains, trains, cause='c', expect=CORRECT, on_cuda={expected})"
    (trial,) = trials(project.add("one", f"CASE = case({scenario})"))
    result = as_if_on_a_gpu(trial, used_it).result()
    assert (result.evidence, result.unverified) == (evidence, unverified)


def test_a_kernel_that_fails_late_is_laid_on_the_form_that_ran_it(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.synchronize", synchronize)
    monkeypatch.setattr(observe, "allocations_on_the_gpu", lambda: 0)
    monkeypatch.setattr(observe, "prepared", lambda run: contextlib.nullcontext())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    assert observe.observe(lambda run: None, Run()).failure.poisons


def test_the_backward_hook_is_on_a_tensor_of_the_runs_device(monkeypatch):
    case, devices = module_of(TRIALS["autocast-in-other-modes[alike]"].path), []
    monkeypatch.setattr(torch.Tensor, "register_hook", lambda leaf, _: devices.append(leaf.device))
    case.surroundings(Run("meta"))["a backward hook"](lambda: None)
    assert devices == [torch.device("meta")]


@pytest.mark.skipif(not (torch.version.cuda and at_least("2.12")), reason="needs a new CUDA build")
@pytest.mark.parametrize("optimizer", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_each_fused_kernel_that_the_wheel_has_for_cuda_is_run(optimizer):
    name = f"aten::_fused_{optimizer.lower()}_"
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
    assert needs.fused(optimizer)(Run("cuda")) is None


class CudaToTheCases(str):
    """The CPU to torch, and CUDA to a case that asks, so that it takes a GPU's branches."""

    __hash__ = str.__hash__

    def __eq__(self, other, depth=1):
        caller = sys._getframe(depth).f_code.co_filename
        asks = caller.startswith(str(cases_root())) or caller == needs.__file__
        return other == ("cuda" if asks else "cpu")

    def __ne__(self, other):
        return not self.__eq__(other, depth=2)


def sends_bf16_to_the_scaler(trial, monkeypatch):
    dtypes, kernel = set(), torch._amp_foreach_non_finite_check_and_unscale_

    def watched(gradients, *others):
        dtypes.update(gradient.dtype for gradient in gradients)
        return kernel(gradients, *others)

    form, run = execute.function_and_run(trial, "fixed", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", watched)
        patch.setattr("torch.cuda.get_device_capability", lambda: PROFILES["h100"].capability)
        observe.observe(form, dataclasses.replace(run, device=CudaToTheCases("cpu")))
    return torch.bfloat16 in dtypes


def test_no_sound_form_sends_bf16_gradients_through_the_scaler_on_a_gpu(monkeypatch):
    """CUDA's kernel refuses them, and the CPU's does not."""
    suspects = [
        trial
        for trial in TRIALS.values()
        if "bfloat16" in trial.path.read_text()
        and not (trial.spec.ranks or trial.spec.slow or trial.spec.card or needs.cpu in trial.needs)
    ]
    assert [t.id for t in suspects if sends_bf16_to_the_scaler(t, monkeypatch)] == []
    assert sends_bf16_to_the_scaler(TRIALS["unscale-divides[bf16]"], monkeypatch)
