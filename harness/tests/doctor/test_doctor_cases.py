"""A case of a user's mistake doubles as a test: named when broken, silent when fixed."""

import multiprocessing
import os

import pytest
import torch

import ampsuite
from ampsuite.case import CORRECT, Control, Run, Scenario
from ampsuite.diagnose.doctor import launch, session
from ampsuite.runner.execute import new_run, observe_role, why_unsupported
from ampsuite.runner.loading import all_trials

# The cases whose cause the doctor must name. A new case need not be one of them.
DIAGNOSED = """
additive-mask-overflow bf16-with-scaler clip-before-unscale closure-unsupported
constant-loss-batch custom-function-dtype double-step double-unscale empty-scaler-state
forward-overflow fp16-params fp16-without-scaler fused-adam fused-flag-mismatch
fused-momentum-uninitialised grads-cleared-before-step grads-not-cleared graph-detached
half-adam-epsilon infeasible-target k80-wav2vec2 loss-not-scaled mask-overflow meta-learning
missing-update nested-autocast-dtypes no-grad-poisons-cache nonfinite-gradient nonfinite-input
nonfinite-weights norm-stats-poisoned optimizer-params-replaced params-frozen precision-loss
ranks-disagree recompute-without-autocast recursive-autocast-leaks resume-from-checkpoint
scale-collapse scaler-bypassed scaler-per-epoch scaler-state-lost scheduler-on-skipped-step
sharded-ranks-skip-apart shared-params-unscaled-twice spectrogram-vit stale-autocast-cache
step-without-backward sum-before-divide underflow unsafe-op update-mid-accumulation
update-without-step updates-round-away
fused-adam-unscales-twice zero-grad-breaks-flat-buffer
dtype-mismatch no-16-bit-kernel inference-overflow pure-bf16-training autocast-not-applied
"""
# These scenarios answer from a GPU's profile. The doctor asks the real GPU: test_doctor_cuda.py.
FROM_A_PROFILE = {"gpu-unsupported", "no-native-precision"}


def is_diagnosed(trial):
    # A scenario's variants differ in the optimizer or the like, and not in the fault.
    if trial.case not in DIAGNOSED.split() or trial.variant != trial.spec.variants[0]:
        return False
    if trial.scenario == "optimizer-state":  # the runner catches it unseen; the corpus has its like
        return False
    if isinstance(trial.spec, Scenario):
        return trial.spec.cause not in {*FROM_A_PROFILE, "torch-bug"}
    return isinstance(trial.spec, Control) and trial.path.parent.name == "threads"


TRIALS = [*filter(is_diagnosed, all_trials())]


def test_each_listed_case_exists():
    assert {trial.case for trial in TRIALS} == set(DIAGNOSED.split())


@pytest.fixture(autouse=True)
def without_the_runners_own_look_at_the_weights(monkeypatch):
    monkeypatch.setattr(Run, "moved", lambda run: True)


def diagnose(trial, form):
    with ampsuite.watch(quiet=True) as diagnosis:
        observe_role(trial, form, "cpu")
    return diagnosis


def as_rank(trial, form, folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    reporter = session.Reporter(folder, None)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    observe_role(trial, form, "cpu")
    reporter.finish()


def diagnose_ranks(trial, form, folder):
    folder.mkdir()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=as_rank, args=(trial, form, folder, rank)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(90)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    return launch.collect(folder, 0)


@pytest.mark.parametrize("trial", TRIALS, ids=lambda each: each.id)
def test_names_the_cause_and_passes_the_fix(trial, tmp_path):
    run = new_run(trial, "cpu")
    if reason := why_unsupported(trial, run):
        pytest.skip(reason)
    breaks_here = isinstance(trial.spec, Scenario) and trial.spec.expected(run) is not CORRECT
    for form, wanted in [("broken", [trial.cause])] * breaks_here + [("fixed", [])]:
        if trial.spec.ranks:
            diagnosis = diagnose_ranks(trial, form, tmp_path / form)
        else:
            diagnosis = diagnose(trial, form)
        assert [each.cause for each in diagnosis.findings][:1] == wanted, (form, diagnosis)
        assert not diagnosis.own_faults, diagnosis.notes
