"""The five scenarios' precisions, and their answers for GPUs that are not there."""

import json
import subprocess
import sys

import pytest

from ampsuite.case import CORRECT, Run
from ampsuite.common.gpus import CUDA_RULES, PRECISIONS, PROFILES
from ampsuite.results.records.schema import Environment, Result
from ampsuite.results.table.model import FORUM_CASES
from ampsuite.runner.environment import with_profile
from ampsuite.runner.loading import all_trials
from ampsuite.runner.profiles import expected_on, runs_for

TRIALS = {trial.id: trial for trial in all_trials()}


@pytest.mark.parametrize("case", FORUM_CASES)
def test_each_forum_scenario_has_a_failure_to_look_for_in_each_precision(case):
    failures = [trial for trial in TRIALS.values() if trial.case == case and trial.cause]
    assert {trial.precision for trial in failures} == set(PRECISIONS)


@pytest.mark.parametrize(("release", "rules"), [("2.3.1", None), ("2.4.1", CUDA_RULES)])
def test_the_profiles_share_one_run(monkeypatch, release, rules):
    monkeypatch.setattr("torch.__version__", release)
    shared = TRIALS["meta-learning[in-place-inner-step-bf16]"]
    assert runs_for(shared, list(PROFILES)) == {rules: list(PROFILES)}
    assert runs_for(TRIALS["k80-wav2vec2[kernels-for-the-card]"], list(PROFILES)) == {
        "k80": ["k80"]
    }
    assert runs_for(TRIALS["double-step[shared-optimizer]"], list(PROFILES)) == {}


@pytest.mark.parametrize(
    ("profile", "precision", "verdict", "reason"),
    [
        ("a100", "bf16", "reproduced", ""),
        ("t4", "fp16", "reproduced", ""),
        ("t4", "bf16", "unsupported", "no native bf16"),
        ("v100", "fp16", "unsupported", "no kernels for the Tesla V100"),
    ],
)
def test_a_profile_allows_for_what_its_gpu_lacks(profile, precision, verdict, reason):
    host = Environment("2.16.0", "cpu", arch_flags=["sm_75", "sm_80"])
    shared = Result("a[b]", "a", "reproduced", True, "cpu", precision=precision)
    result = expected_on(with_profile(host, profile), shared)
    assert (result.verdict, result.evidence, reason in result.message) == (
        verdict,
        "emulated",
        True,
    )


def test_a_missing_kernel_is_expected_on_cuda_only_where_torchs_own_table_lacks_it():
    ops = {"distances": "nn.functional.pdist", "inverse": "linalg.inv", "fft": "fft.rfft"}
    # In a child, since importing the table changes torch's switches.
    script = (
        "import json, torch; from torch.testing._internal.common_methods_invocations import op_db;"
        "print(json.dumps([o.name for o in op_db if torch.bfloat16 in o.supported_dtypes('cuda')]))"
    )
    has_bf16 = json.loads(subprocess.check_output([sys.executable, "-c", script]).splitlines()[-1])
    for scenario, op in ops.items():
        expected = TRIALS[f"no-16-bit-kernel[{scenario}]"].spec.expected(Run("cuda"))
        assert (expected is CORRECT) == (op in has_bf16), op
