import pytest

from ampsuite.results.history.merge import History

A, B, C = "2.4.1+cu121", "2.5.1+cu124", "2.6.0+cu124"
STEP = ("net", "fp16")
ZEN3 = {"cpu": "AMD EPYC", "cpu_native": [], "cpu_id": "25-1"}
ZEN4 = {"cpu": "AMD EPYC", "cpu_native": ["bf16"], "cpu_id": "25-17"}


@pytest.fixture
def asked(record):
    """The timings, and a timeline for each of the three releases."""

    def build(*timings, **fields):
        history = History([*(record({"a": "absent"}, t, **fields) for t in (A, B, C)), *timings])
        return history.timings(), *history.timelines()

    return build


def test_a_direct_ratio_reads_both_ways(asked, timing):
    timings, a, b, c = asked(timing(B, C, {"net fp16": 3.0, "my step.py:step": 1.0}))
    assert list(timings.between(b, c)) == [("my step.py:step", ""), STEP]
    assert timings.between(b, c)[STEP].verdict == "slower"
    back = timings.between(c, b)[STEP]
    assert (back.verdict, back.interval.ratio) == ("faster", pytest.approx(1 / 3))
    assert timings.between(a, c) == timings.between(c, c) == {}


def test_two_releases_compare_through_their_reference(asked, timing):
    timings, a, b, c = asked(timing(A, B, {"net fp16": 0.5}), timing(A, C, {"net fp16": 1.0}))
    found = timings.between(b, c)[STEP]
    assert (found.verdict, found.through.torch, found.interval.ratio) == ("slower", A, 2)
    assert found.interval.high == pytest.approx(2 * 1.02 ** (2**0.5))
    assert timings.reference(c).torch == A
    assert [timings.to_reference(each)[STEP].interval.ratio for each in (a, b, c)] == [1, 0.5, 1]


def test_a_side_that_crashed_leaves_no_ratio(asked, timing):
    timings, _, b, c = asked(timing(A, B, {"net fp16": None}), timing(A, C, {"net fp16": 1.0}))
    found = timings.between(b, c)[STEP]
    assert (found.verdict, found.interval, found.message) == ("error", None, "it crashed")


def test_ratios_from_two_processors_of_one_name_are_not_multiplied(asked, timing):
    legs = timing(A, B, {"net fp16": 1}, machine=ZEN3), timing(A, C, {"net fp16": 4}, machine=ZEN4)
    timings, _, b, c = asked(*legs)
    assert timings.between(b, c) == {}


def test_a_ratio_holds_for_its_own_gpu_and_build(asked, timing):
    others = timing(B, C, {"net fp16": 2}, gpu="A100"), timing(B, "2.6.0+cu118", {"net fp16": 2})
    for fields in ({}, {"gpu": "T4"}):
        timings, _, b, c = asked(*others, **fields)
        assert timings.between(b, c) == {}


@pytest.mark.parametrize(("reach", "verdict"), [(1.02, "same"), (3, "slower")])
def test_only_a_timing_that_contradicts_a_slowdown_lifts_it(asked, timing, reach, verdict):
    timings, _, b, c = asked(timing(B, C, {"net fp16": 2}), timing(B, C, {"net fp16": 1}, reach))
    assert timings.between(b, c)[STEP].verdict == verdict
