"""Adam on fp16 parameters divides by zero

With fp16 parameters Adam's state is fp16 too. A small squared gradient and the default epsilon of
1e-8 both round to 0, and the first step divides by their sum. Keep the parameters in fp32, and let
autocast make the fp16 copies.
"""

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import adam, regression


def trains_in_pure_half(run: Run) -> Steps:
    model, batches = regression(run)
    model.half()
    scaler = run.scaler(enabled=False)
    yield from train(run, model, batches, adam(model), scaler)


def keeps_fp32_weights(run: Run) -> Steps:
    model, batches = regression(run)
    scaler = run.scaler()
    yield from train(run, model, batches, adam(model), scaler)


CASE = Case(
    Scenario(
        "pure-half",
        trains_in_pure_half,
        keeps_fp32_weights,
        cause="fp16-params",
        fix="Keep the parameters in fp32, and train with autocast and a scaler.",
        expect=symptoms.WEIGHTS_RUINED,
        needs=[needs.fp16],
    ),
    sources=["https://github.com/pytorch/pytorch/issues/147437"],
)
