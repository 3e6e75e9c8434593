"""Clearing autocast's cache misses other threads

Each thread had a cache of its own, so `clear_autocast_cache()` left another thread's 16-bit copies
in place. On CUDA that is a leak in the backward thread. Here a worker goes on using the first
step's weights, which we infer to have the same root. Clear the cache on the thread that filled it.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, Symptom, needs
from ampsuite.models.toy import regression, sgd


def fit(run: Run, clear: Callable[[ThreadPoolExecutor], object]) -> Steps:
    model, batches = regression(run)
    optimizer, region = sgd(model), run.autocast(torch.bfloat16)
    with ThreadPoolExecutor(1, initializer=region.__enter__) as worker:
        for x, y in batches:
            optimizer.zero_grad()
            loss = mse_loss(worker.submit(model, x).result().float(), y)
            loss.backward()
            optimizer.step()
            clear(worker)
            yield loss


def clears_on_the_main_thread(run: Run) -> Steps:
    yield from fit(run, clear=lambda worker: torch.clear_autocast_cache())


def clears_on_the_worker(run: Run) -> Steps:
    yield from fit(run, clear=lambda worker: worker.submit(torch.clear_autocast_cache).result())


STALE = Symptom(
    "the weights move, and each batch gives the same loss as before",
    lambda broken, _: all(broken.moved) and broken.losses[-4:] == broken.losses[:4],
    in_weights=True,
)

CASE = Case(
    Scenario(
        "worker-thread",
        clears_on_the_main_thread,
        clears_on_the_worker,
        cause="torch-bug",
        fix="Call `clear_autocast_cache()` on the thread that filled the cache.",
        expect={"1.13": STALE, "2.0": CORRECT},
        needs=[needs.bf16],
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/86136",
        "https://github.com/pytorch/pytorch/pull/86492",
    ],
)
