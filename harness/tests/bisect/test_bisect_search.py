import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from ampsuite.matrix.bisect.search import Boundary, search, usable_ends

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
any_history = st.lists(st.sampled_from(["a", "b", "c", None]), max_size=20).flatmap(
    lambda middle: st.sampled_from("ab").map(lambda last: ["a", *middle, last])
)


@st.composite
def staircases(draw):
    """Behaviours that never come back, with some releases skipped."""
    steps = sorted(draw(st.lists(st.integers(0, 3), min_size=2, max_size=25)))
    skips = draw(st.sets(st.integers(1, 23)))
    return [None if at in skips and at < len(steps) - 1 else step for at, step in enumerate(steps)]


def run(history, **options):
    asked = []

    def behaviour(name):
        asked.append(int(name))
        return history[int(name)]

    return search([str(at) for at in range(len(history))], behaviour, **options), asked


def true_boundaries(history):
    testable = [at for at, behaviour in enumerate(history) if behaviour is not None]
    return [
        Boundary(str(low), str(high), tuple(map(str, range(low + 1, high))))
        for low, high in itertools.pairwise(testable)
        if history[low] != history[high]
    ]


def test_one_change_takes_log2_tries():
    for count in range(2, 40):
        for at in range(1, count):
            found, asked = run(["old"] * at + ["new"] * (count - at))
            assert found == [Boundary(str(at - 1), str(at))]
            assert len(asked) <= 2 + math.ceil(math.log2(count - 1))


@seeded
@given(staircases())
def test_every_change_is_found_as_narrowly_as_the_skips_allow(history):
    assert run(history)[0] == true_boundaries(history)


@seeded
@given(any_history)
def test_nothing_false_is_claimed_and_nothing_is_tried_twice(history):
    found, asked = run(history)
    assert set(found) <= set(true_boundaries(history))
    assert len(asked) == len(set(asked))
    if history[0] == history[-1]:
        assert (found, len(asked)) == ([], 2)
    else:
        assert found


@seeded
@given(any_history)
def test_every_finds_what_came_and_went(history):
    assert run(history, every=True)[0] == true_boundaries(history)


@seeded
@given(st.lists(st.booleans(), max_size=8))
def test_ends_move_inwards_past_skips(usable):
    names = [str(at) for at in range(len(usable))]
    good = [at for at, flag in enumerate(usable) if flag]
    expected = names[good[0] : good[-1] + 1] if good else []
    assert usable_ends(names, lambda name: usable[int(name)]) == expected
