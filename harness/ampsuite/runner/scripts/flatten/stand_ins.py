"""Plain torch for the harness's helpers. This module is read as source, and never run.

A function here takes the place of the harness's function of the same name.
"""

# ruff: noqa: F401  (the templates of `lowering` and `program` take their names from here)

import contextlib
import functools
import io
import random
import tempfile
from itertools import cycle, islice
from typing import Any
from unittest import TestCase

import torch
from torch.nn.utils import parameters_to_vector

from ampsuite.compat.api import grad_scaler
from ampsuite.compat.cuda import answering_as
from ampsuite.compat.shim import scaler_shim

assert_close = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def relative_error(actual: Any, expected: Any) -> Any:
    a, b = (torch.cat([t.detach().double().flatten() for t in ts]) for ts in (actual, expected))
    return (a - b).norm() / b.norm()


def weight_of(layer: Any) -> Any:
    return layer.weight


def gradient_of(weight: Any) -> Any:
    return weight.grad


def through_disk(checkpoint: Any, **load_options: Any) -> Any:
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), **load_options)


def forget_compiled_code() -> None:
    return None
