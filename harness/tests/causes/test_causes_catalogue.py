import re

import pytest

from ampsuite.causes import CAUSES, FAMILIES
from ampsuite.causes.numbers import has_collapsed
from ampsuite.common.paths import case_files, case_id

# People keep these in scripts and ignore lists. Add to this list; never take from it.
PUBLISHED = """
optimizer-params-replaced params-frozen graph-detached step-without-backward
grads-cleared-before-step update-without-step missing-update double-unscale
update-mid-accumulation double-step loss-not-scaled scaler-bypassed grads-not-cleared
clip-before-unscale scheduler-on-skipped-step closure-unsupported fp16-params bf16-with-scaler
fp16-without-scaler unsafe-op custom-function-dtype stale-autocast-cache nonfinite-input
nonfinite-weights infeasible-target forward-overflow nonfinite-gradient mask-overflow underflow
precision-loss norm-stats-poisoned scale-collapse scaler-state-lost empty-scaler-state
fused-flag-mismatch fused-momentum-uninitialised ranks-disagree gpu-unsupported
no-native-precision torch-bug autocast-state-leak dtype-mismatch no-16-bit-kernel
compiled-backward-autocast autocast-not-applied torch-too-old outdated-api
precision-settings-conflict sharded-dtypes-differ not-compute-bound cast-copies
"""


def test_no_published_id_is_lost():
    assert set(PUBLISHED.split()) <= set(CAUSES)


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_a_cause_is_fit_to_show(cause):
    assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", cause.id)
    assert cause.family in FAMILIES
    for text in (cause.summary, cause.fix, cause.tell_apart):
        assert text.endswith(".")
        assert text.count("`") % 2 == 0
    assert {each for each in cause.leads_to if isinstance(each, str)} <= set(CAUSES)
    assert not (cause.proven_by and re.search(cause.proven_by, "CUDA out of memory"))


@pytest.mark.parametrize(
    ("scale", "is_falling", "collapsed"),
    [(2.0, True, False), (0.5, True, True), (0.001, False, False), (0.00006, False, True)],
)
def test_a_low_scale_has_collapsed_if_it_is_falling_or_tiny(scale, is_falling, collapsed):
    assert has_collapsed(scale, is_falling) == collapsed


def test_every_cause_names_a_case_that_exists():
    assert {cause.case for cause in CAUSES.values()} <= set(map(case_id, case_files()))
