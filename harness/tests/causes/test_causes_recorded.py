import json
from pathlib import Path

import pytest

from ampsuite.causes import CAUSES
from ampsuite.causes.recorded import (
    CASE_MARKS,
    DIGEST,
    known_bug,
    missing_api,
    missing_kernel,
    scenario_for,
)
from ampsuite.common.paths import case_files, case_id
from ampsuite.diagnose.explain.digest import digest, shipped_digest
from ampsuite.results.baselines.known_findings import Baseline, KnownFinding, Triage

RECORDED = Path(__file__).parents[3] / "reports" / "recorded"
MIXED = "RuntimeError: mat1 and mat2 must have the same dtype, but got BFloat16 and Float"
FAST_PATH = f"    return torch._transformer_encoder_layer_fwd(\n{MIXED}"


def test_the_digest_is_that_of_the_shipped_records():
    is_fresh = json.loads(DIGEST.read_bytes()) == shipped_digest(RECORDED)
    assert is_fresh, "run `python -m ampsuite.diagnose.explain.digest reports/recorded`"


def test_marks_and_situations_name_what_exists():
    sources = {case_id(path): path.read_text() for path in case_files()}
    assert set(CASE_MARKS) <= set(sources)
    for cause in CAUSES.values():
        for situation in cause.situations.values():
            case, scenario = situation.scenario.split(":")
            assert f'"{scenario}",' in sources[case]


@pytest.mark.parametrize(
    ("text", "release", "fixed_in"),
    [
        (FAST_PATH, "2.4.0+cu121", "2.6.0"),
        (FAST_PATH, "2.6.0", None),
        (FAST_PATH, "2.10.0.dev1", None),
        (MIXED, "2.4.1", None),
        ("torch._transformer_encoder_layer_fwd(\nRuntimeError: out of memory", "2.4.1", None),
        ("F.bilinear(a, b, w)\nAll tensors must have the same dtype, got input1: float", "9.0", ""),
    ],
    ids=["in", "fixed", "two-digits", "no-frame", "other-message", "still-present-in-the-sweep"],
)
def test_a_bug_needs_its_message_its_frame_and_its_release(text, release, fixed_in):
    bug = known_bug(text, release)
    assert (bug and bug.fixed_in) == fixed_in


@pytest.mark.parametrize(
    ("kernel", "release", "first"),
    [
        ("LayerNormKernelImpl", "2.0.1", "2.3.1"),
        ("LayerNormKernelImpl", "2.3.0", None),
        ("lu_cpu", "2.16.0", ""),
        ("erf_cuda", "1.13.1", None),
        ("my_extension", "1.13.1", None),
    ],
)
def test_a_kernels_first_release_comes_from_the_sweep(kernel, release, first):
    found = missing_kernel(f"\"{kernel}\" not implemented for 'Half'", release)
    assert (found and found.first_release) == first


def test_only_what_is_triaged_as_real_or_plainly_refused_enters_the_digest():
    def finding(subject):
        return KnownFinding(subject, "eager", "raises", "raises: it did not work (bf16)", ["2.0.1"])

    sweep = Baseline(
        {"eager": ["2.0.1", "2.10.0"]},
        {name: finding(f"torch.{name}") for name in ("real", "meant", "unread")},
        {
            "2.0.1": {"torch.gained": "fp16 gives refused", "torch.cast": "fp16 gives refused"},
            "2.10.0": {"torch.gained": "as given", "torch.cast": "fp16 gives fp32"},
        },
    )
    made = digest([], [sweep], {"real": Triage("real"), "meant": Triage("by design")})
    assert [(e["bug"]["id"], e["bug"]["fixed_in"]) for e in made["bugs"]] == [("real", "2.10.0")]
    assert made["kernels"] == {"fp16": {"gained": ["torch.gained", "2.10.0"]}, "bf16": {}}


def test_a_bug_whose_wording_changed_is_not_called_fixed():
    def finding(release):
        return KnownFinding("torch.cat", "eager", "raises", "raises: it did not work", [release])

    findings = {"old": finding("2.0.1"), "new": finding("2.10.0")}
    sweep = Baseline({"eager": ["2.0.1", "2.10.0"]}, findings, {})
    made = digest([], [sweep], {"old": Triage("real", same_as="new")})
    assert [each["bug"]["fixed_in"] for each in made["bugs"]] == [""]


@pytest.mark.parametrize(
    ("error", "first"),
    [
        ("module 'torch' has no attribute 'autocast'", "1.10"),
        ("module 'torch.cuda.amp' has no attribute 'autocast'", "1.6"),
        ("cannot import name 'custom_fwd' from 'torch.amp'", "2.4"),
        ("module 'torch' has no attribute 'autocasting'", None),
    ],
)
def test_an_apis_first_release(error, first):
    api = missing_api(error)
    assert (api and api.first_release) == first


@pytest.mark.parametrize(
    ("cause", "error", "scenario"),
    [
        (
            "missing-update",
            "step() has already been called since the last",
            "missing-update:left-out",
        ),
        (
            "missing-update",
            "unscale_() has already been called on this optimizer",
            "missing-update:skip-path",
        ),
        ("optimizer-params-replaced", "", "optimizer-params-replaced:new-head"),
        ("fp16-params", "", "half-adam-epsilon:pure-half"),
        ("fp16-params", "an error that no scenario raises", "fp16-params"),
    ],
)
def test_a_scenario_shows_what_the_user_saw(cause, error, scenario):
    assert scenario_for(CAUSES[cause], error) == scenario
