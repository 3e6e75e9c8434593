import json
from dataclasses import replace
from pathlib import Path

import pytest

from ampsuite.results.gate.accepted import Accepted
from ampsuite.results.gate.speed import slowdowns, speed_flags
from ampsuite.results.history.merge import History
from ampsuite.results.history.throughput import speed_series
from ampsuite.results.records.schema import CaseText, Throughput

STEADY = [{"fp32": 100}] * 8


@pytest.fixture
def timed(record):
    """A run, from each precision's rate, or its rate and further fields."""

    def build(rates, *where, **fields):
        given = {p: each if isinstance(each, tuple) else (each, {}) for p, each in rates.items()}
        figures = [Throughput("vit", p, rate, **more) for p, (rate, more) in given.items()]
        return record({"a": "absent"}, *where, throughput=figures, **fields)

    return build


def suspected(*runs):
    return slowdowns(speed_series(History(runs).timelines()))


def paced(rate, yardstick):
    return {"fp32": (rate, {"yardstick": yardstick})}


def peak(size):
    return {"fp32": (100, {"peak_memory_bytes": size})}


@pytest.mark.parametrize(
    ("nights", "measures"),
    [
        ([{"fp32": 100}, {"fp32": 50}], ["rate"]),
        ([{"fp32": 50}, {"fp32": 100}], []),
        ([{"fp32": 100}, {"fp32": 75}], []),
        ([*STEADY, {"fp32": 75}], ["rate"]),
        ([*STEADY, {"fp32": 85}], []),
        ([*STEADY, {"fp32": 80}, {"fp32": 75}], []),  # the series has shown itself noisy
        ([*STEADY, {"fp32": 10}, {"fp32": 50}, {"fp32": 50}], ["rate"]),
        ([*STEADY, {"fp32": 50}, {"fp32": 100}], []),
        ([paced(100, 1), paced(33, 3)], []),  # the machine was slow
        ([paced(100, 2), paced(100, 1)], ["calibrated"]),  # and its recovery hides nothing
        ([{"fp32": 100}, paced(50, 1)], ["rate"]),
        ([{"fp32": 100, "fp16": 200}, {"fp32": 160, "fp16": 160}], ["speed_up"]),
        ([{"fp32": 100, "fp16": 200}, {"fp32": 200, "fp16": 200}], []),
        ([peak(100), peak(115)], ["memory"]),
        ([peak(100), peak(106)], []),
        ([peak(-64), peak(100)], []),
        ([{"fp32": 1e308}, {"fp32": 5e-324}], []),
    ],
)
def test_the_last_figure_is_held_to_its_past(timed, nights, measures):
    assert [each.suspicion.measure for each in suspected(*map(timed, nights))] == measures


def test_another_release_machine_or_batch_is_no_past(timed):
    fast, slow = timed({"fp32": 100}), timed({"fp32": 10})
    assert suspected(fast, slow)
    for other in ({"torch": "2.5.1"}, {"cpu": "Atom"}, {"runner": "east"}):
        assert not suspected(fast, replace(slow, environment=replace(slow.environment, **other)))
    assert not suspected(fast, timed({"fp32": (10, {"batch": 1})}))


def test_a_suspicion_outlasts_a_run_that_did_not_time_it_but_not_the_workload(timed):
    runs = timed({"fp32": 100}), timed({"fp32": 10})
    assert suspected(*runs, timed({}), timed({"bf16": 1}, selection="-k other"))
    assert not suspected(*runs, timed({"bf16": 1}))


@pytest.mark.parametrize(
    ("channel", "before", "now", "sides"),
    [
        (None, "2.6.0", "2.6.0", "--base 2.5.1 --new 2.6.0"),
        ("latest", "2.4.1", "2.6.0", "--base 2.4.1 --new latest"),
        ("nightly", "2.7.0.dev1", "2.7.0.dev2", "--base 2.6.0 --new nightly"),
    ],
)
def test_the_command_names_builds_that_can_be_installed(timed, channel, before, now, sides):
    fields = {"channel": channel, "gpu": "T4", "cases": {"vit": CaseText(folder="our cases")}}
    (found,) = suspected(timed({"fp16": 2}, before, **fields), timed({"fp16": 1}, now, **fields))
    rest = "--workload vit --precision fp16 --device cuda '--cases=our cases'"
    assert found.command == f"ampsuite ab {sides} {rest}"


def test_the_nightly_and_the_front_page_say_the_same_and_stay_green(timed, night, front_page):
    assert "Suspected" not in night(1, {"job": [timed({"fp32": 695})]}).stdout
    assert "nothing needs attention" in front_page()[1]
    done = night(2, {"job": [timed({"fp32": 347})]})
    green, page = front_page()
    assert (done.exit_code, green, "nothing needs attention" in page) == (0, True, False)
    for text in ("347 samples/s, 50% under the run before (695)", "ampsuite ab --", "2026-01-01"):
        assert text in done.stdout
        assert text in page


def test_the_ratio_beside_two_rates_is_theirs_and_only_the_rule_allows_for_pace(timed):
    run = timed({"fp32": (100, {"yardstick": 2}), "fp16": (50, {"yardstick": 1})})
    fp16 = next(s.latest for s in speed_series(History([run]).timelines()) if s.precision == "fp16")
    assert (fp16.times_fp32, fp16.speed_up) == (0.5, 0.25)


ZEN3 = {"cpu": "AMD EPYC", "cpu_native": ["fp32"], "cpu_id": "25-1"}
MOVE = "2.4.1 2.5.1 --fail-on blocking"


@pytest.mark.parametrize(
    ("before", "is_past"),
    [
        (ZEN3 | {"cpu_id": None}, True),
        (ZEN3 | {"cpu_id": "23-49"}, False),
        (ZEN3 | {"cpu_id": None, "cpu_native": ["fp32", "bf16"]}, False),
    ],
)
def test_two_processors_of_one_name_share_no_series(timed, before, is_past):
    runs = timed({"bf16": 400}, machine=before), timed({"bf16": 100}, machine=ZEN3)
    assert [flag.kind for flag in speed_flags(History(runs))] == [
        "suspected" if is_past else "no history"
    ]


@pytest.mark.parametrize("tonight", [{}, {"fp32": 100}])
def test_a_workload_that_is_no_longer_timed_is_flagged(timed, tonight):
    before = timed({"fp32": 100, "fp16": 100})
    assert not speed_flags(History([before, timed(tonight, selection="-k other")]))
    (flag,) = speed_flags(History([before, timed(tonight), timed(tonight)]))
    assert (flag.kind, "vit fp16" in flag.workload) == ("no longer timed", True)


def test_a_new_release_is_flagged_from_its_first_night(timed, timing):
    runs = [timed({"fp16": 100}), timed({"fp16": 50}, "2.5.1")]
    paired = [timing("2.4.1+cu121", "2.5.1", {"vit fp16": ratio}) for ratio in (2, 1)]
    found = [speed_flags(History(runs + paired[:count])) for count in range(3)]
    assert [[flag.kind for flag in flags] for flags in found] == [["suspected"], ["slower"], []]
    assert not speed_flags(History(runs + paired[:1]), [Accepted("vit fp16", "slower", "known")])


@pytest.fixture
def move(timed, timing, save):
    """Records two releases on a CPU and a GPU, and gives a way to time them on the CPU."""
    for torch in ("2.4.1", "2.5.1"):
        save("reports", timed({"fp16": 9, "bf16": 9}, torch), timed({}, torch, gpu="T4"))
    return lambda *given: save("reports", timing("2.4.1", "2.5.1", *given))


def test_a_confirmed_slowdown_blocks_on_its_hardware_until_it_is_accepted(compare, move):
    move({"vit fp16": 2, "vit bf16": 0.5})
    data = json.loads(compare(f"{MOVE} --json")[1])
    found = [(c["column"][-3:], c["id"], c["kind"], c["fails"]) for c in data["changes"]]
    assert found == [("cpu", "vit fp16", "slower", True), ("cpu", "vit bf16", "faster", False)]
    assert [each["compared"] for each in data["speed"]] == [True, False]
    assert compare("2.4.1@T4 2.5.1@T4")[0] == 0
    assert compare(f"{MOVE} --write-accepted ok.json")[0] == 0
    for ratio, status in ((2.2, 0), (1.5, 0), (3, 1)):
        move({"vit fp16": ratio})
        assert compare(f"{MOVE} --accept ok.json")[0] == status


def test_a_suspected_slowdown_is_named_and_a_crashed_timing_is_no_answer(compare, move):
    move({"vit fp16": 1.4}, 2)
    status, output, _ = compare(MOVE)
    assert (status, "Suspected to be slower: `vit fp16`" in output) == (0, True)
    assert "Not timed in pairs: `vit bf16`" in output
    move({"vit bf16": None})
    assert compare(MOVE)[1].startswith("No answer")


@pytest.mark.parametrize("form", ["text", "markdown", "json", "junit"])
def test_where_speed_was_not_compared_the_answer_says_so(compare, move, form):
    status, output, _ = compare(f"{MOVE} --format {form}")
    assert (status, "Speed was not compared" in output) == (0, True)


def test_the_report_says_the_same_of_speed(move, front_page):
    move({"vit fp16": 2, "vit bf16": 1})
    front_page("reports")
    data = Path("site/assets/compare-data.js").read_text()
    for words in ("2.0 times the step time", "Speed was not compared on `T4`"):
        assert words in data


def test_two_environments_of_one_torch_are_compared_by_name(compare, record, timing, save):
    paired = timing("2.4.1", "2.4.1", {"vit fp16": 2}, channel="dev")
    base = replace(paired.comparison.base, channel="prod")
    save("reports", replace(paired, comparison=replace(paired.comparison, base=base)))
    save("reports", *(record({"a": "absent"}, "2.4.1", channel=name) for name in ("prod", "dev")))
    Path("prod").mkdir()
    Path("prod/pyvenv.cfg").touch()
    assert [compare(f"{each} --fail-on blocking")[0] for each in ("prod dev", "dev prod")] == [1, 0]
