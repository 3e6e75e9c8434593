"""torch's own tables of sample inputs, which every wheel carries for its tests.

Importing them changes torch's global switches, so only a process that ends afterwards may do it.
"""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ampsuite.compat.api import at_least

_PACKAGE = "torch.testing._internal"


def op_table() -> list[Any]:
    return list(importlib.import_module(f"{_PACKAGE}.common_methods_invocations").op_db)


def module_table() -> list[Any]:
    return list(importlib.import_module(f"{_PACKAGE}.common_modules").module_db)


def optimizer_table() -> Iterator[tuple[type, list[dict[str, Any]]]]:
    """Each optimizer with its settings. Before there was a table, with the least that it needs."""
    if not at_least("2.3"):
        for _, kind in inspect.getmembers(torch.optim, inspect.isclass):
            if kind is not torch.optim.Optimizer:
                yield kind, [{"lr": 0.01}]
        return
    for row in importlib.import_module(f"{_PACKAGE}.common_optimizers").optim_db:
        yield row.optim_cls, [each.kwargs for each in row.optim_inputs_func(device="cpu")]
