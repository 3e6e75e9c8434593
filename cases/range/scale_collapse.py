"""A bad stretch drives the scale so low that it never recovers

The scale halves in one step and doubles only after 2000. After a run of overflows it is far below
1, where it shrinks the gradients until fp16 flushes them to zero. The steps are no longer skipped,
and they change nothing. Find what overflowed; meanwhile, put a floor under the scale.

In the report the scale falls and a floor helps. That gradients were flushed to zero is inferred.
"""

from torch import nn

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import Batches, overflow_once, regression, sgd


def with_a_bad_stretch(run: Run) -> tuple[nn.Module, Batches]:
    """From step 2, 36 backward passes overflow."""
    model, batches = regression(run)
    for step in range(2, 38):
        overflow_once(model.get_parameter("0.weight"), at=step)
    return model, batches


def lets_it_fall(run: Run) -> Steps:
    model, batches = with_a_bad_stretch(run)
    scaler = run.scaler(enabled=True)
    for loss in train(run, model, batches, sgd(model), scaler):
        yield loss.detach()


def keeps_a_floor(run: Run) -> Steps:
    model, batches = with_a_bad_stretch(run)
    scaler = run.scaler(enabled=True)
    for loss in train(run, model, batches, sgd(model), scaler):
        if scaler.get_scale() < 128:
            scaler.update(128.0)
        yield loss.detach()


CASE = Case(
    Scenario(
        "no-recovery",
        lets_it_fall,
        keeps_a_floor,
        cause="scale-collapse",
        fix="Raise the scale to a floor such as 128 whenever it falls below it.",
        expect=symptoms.SCALE_COLLAPSES,
        needs=[needs.fp16],
        steps=80,
        inferred=True,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/40497"],
)
