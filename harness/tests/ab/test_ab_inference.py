import numpy as np
import pytest
from scipy import stats

from ampsuite.common.paired_timing import Interval, Wave, estimate, judge, summarize
from ampsuite.matrix.ab import experiment
from ampsuite.matrix.ab.experiment import TimingPlan, WorkOrder, time_workloads

BASE, NEW = [1.0, 1.04, 0.97, 1.01], [1.12, 1.13, 1.05, 1.15]


def test_one_wave_is_the_two_sample_interval():
    expected = stats.ttest_ind(np.log(NEW), np.log(BASE)).confidence_interval(0.99)
    interval = estimate([Wave(BASE, NEW)], 0.01)
    assert [interval.low, interval.high] == pytest.approx(np.exp(expected))


def test_waves_of_one_pair_are_the_paired_interval():
    expected = stats.ttest_rel(np.log(NEW), np.log(BASE)).confidence_interval(0.99)
    interval = estimate([Wave([b], [n]) for b, n in zip(BASE, NEW, strict=True)], 0.01)
    assert [interval.low, interval.high] == pytest.approx(np.exp(expected))


def test_a_slow_spell_and_a_disturbed_block_leave_the_ratio_alone():
    rounds = np.outer([1] * 10 + [3] * 10, [1.0, 1.0, 1.0, 1.1])
    rounds[4, 0] *= 20
    figures = summarize(rounds)
    assert np.divide(figures, figures[1]) == pytest.approx([1, 1, 1, 1.1], abs=0.01)


@pytest.mark.parametrize(
    ("low", "ratio", "high", "verdict"),
    [
        (1.01, 1.10, 1.20, "slower"),
        (0.99, 1.10, 1.22, "inconclusive"),
        (1.02, 1.04, 1.06, "inconclusive"),
        (1.01, 1.02, 1.03, "same"),
        (0.90, 1.00, 1.04, "inconclusive"),
        (0.80, 0.88, 0.97, "faster"),
    ],
)
def test_verdicts(low, ratio, high, verdict):
    assert judge(Interval(ratio, low, high), 0.05) == verdict


@pytest.fixture
def simulate(monkeypatch, sides):
    """Runs the real stopping rule on drawn step times."""
    chance = np.random.default_rng(0)

    def run(effects, spread, **plan):
        def run_wave(base, new, rows, plan):
            for row in rows:
                times = np.exp(chance.normal(0, spread, (2, plan.width)) + chance.normal())
                row.waves.append(Wave(times[0], times[1] * effects[int(row.workload.name)]))

        monkeypatch.setattr(experiment, "_run_wave", run_wave)
        workloads = [WorkOrder(str(number), ()) for number in range(len(effects))]
        return time_workloads(*sides, workloads, TimingPlan(**plan))

    return run


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_false_alarms_are_controlled_over_every_look_and_workload(simulate, device):
    # So noisy that the margin gives no help, and every look is taken.
    tables = [simulate([1] * 5, spread=0.4, device=device) for _ in range(300)]
    alarms = sum(any(row.verdict in ("slower", "faster") for row in table) for table in tables)
    assert alarms <= 0.07 * len(tables)


def test_only_unclear_workloads_get_more_processes(simulate):
    clear, on_the_margin = simulate([2, 1.02], spread=0.02, margin=0.02, looks=8)
    assert (clear.verdict, len(clear.base_seconds)) == ("slower", 3)
    assert len(on_the_margin.base_seconds) > 3


def test_the_time_limit_ends_the_looks_but_not_the_first(simulate):
    (row,) = simulate([1], spread=0.4, seconds=0)
    assert (row.verdict, len(row.new_seconds)) == ("inconclusive", 3)
