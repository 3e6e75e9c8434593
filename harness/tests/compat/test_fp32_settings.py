"""TF32 and its relatives, in both of torch's spellings."""

import itertools

import pytest
import torch

import ampsuite
from ampsuite.compat.api import at_least
from ampsuite.compat.state import switches_restored, true_fp32

OLDER = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32"]
OPS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"]
NEWER = [f"{op}.fp32_precision" for op in OPS] * at_least("2.9")
LINES = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    *[
        f"torch.backends.{name} = '{value}'"
        for name in [*NEWER, "fp32_precision", "cudnn.fp32_precision"] * at_least("2.9")
        for value in ("tf32", "ieee")
    ],
]


def reading(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "raises"


def settings():
    read = {name: reading(f"torch.backends.{name}") for name in OLDER + NEWER}
    return {**read, "matmul": reading("torch.get_float32_matmul_precision()")}


def test_any_mix_of_settings_is_put_back_and_true_fp32_overrides_it():
    initial = settings()
    for (first, second), inner in zip(itertools.product(LINES, LINES), itertools.cycle(LINES[1:])):
        with switches_restored():
            exec(f"{first}; {second}")
            before = settings()
            with true_fp32():
                assert set(settings().values()) <= {False, "none", "highest"}
                exec(inner)
            assert settings() == before, (first, second, inner)
        assert settings() == initial


@pytest.mark.skipif(not at_least("2.9"), reason="fp32_precision came with torch 2.9")
def test_a_setting_that_was_inherited_still_is():
    with switches_restored():
        torch.backends.fp32_precision = "tf32"
        with true_fp32():
            pass
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_the_audits_reference_is_true_fp32_and_its_16_bit_pass_has_the_users_settings():
    model, batch, seen = torch.nn.Linear(4, 4), torch.ones(2, 4), {}

    def loss():
        out = model(batch)
        seen[out.dtype] = settings()
        return out.float().square().mean()

    with switches_restored():
        exec("torch.backends.cuda.matmul.fp32_precision = 'tf32'" if NEWER else LINES[2])
        users = settings()
        ampsuite.audit(model, loss, precisions="bf16", timing_seconds=0)
        assert seen[torch.bfloat16] == users == settings()
    assert set(seen[torch.float32].values()) <= {False, "none", "highest"}
