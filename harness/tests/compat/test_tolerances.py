import math

import pytest
import torch

from ampsuite.compat import tolerances

EXACT = torch.linspace(1, 2, 50)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_agrees_and_a_tenth_does_not(dtype):
    assert tolerances.mismatch(EXACT.to(dtype), EXACT, dtype) is None
    assert tolerances.mismatch((EXACT * 1.1).to(dtype), EXACT, dtype).kind == "numbers"


def test_16_bit_rounding_is_too_much_for_fp32_work():
    assert tolerances.mismatch(EXACT.half().float(), EXACT, torch.float32).kind == "numbers"


def test_only_elements_that_are_finite_in_the_reference_count():
    spoiled = torch.cat([EXACT[:-1], torch.tensor([math.inf])])
    assert tolerances.mismatch(spoiled, EXACT, torch.float16).kind == "nonfinite"
    assert tolerances.mismatch(EXACT, spoiled, torch.float16) is None
    assert tolerances.mismatch(EXACT * 2, spoiled, torch.float16).kind == "numbers"


def test_shapes_are_not_broadcast():
    assert tolerances.mismatch(EXACT[None], EXACT, torch.float16).kind == "shape"


def test_spreads_are_drawn_until_one_explains_the_gap():
    spreads = iter([0.001, 1.0, 5.0])
    assert tolerances.mismatch(EXACT * 1.1, EXACT, torch.bfloat16, spreads) is None
    assert list(spreads) == [5.0]
    assert tolerances.mismatch(EXACT * 1.1, EXACT, torch.bfloat16, [0.001])
