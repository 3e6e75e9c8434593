"""The `spectral_norm` parametrization fails under CUDA autocast

It went from `dot` to `vdot`, which CUDA's autocast did not promote, so an fp32 vector meets a
16-bit product. The older `torch.nn.utils.spectral_norm` still uses `dot`. The releases come from
each wheel's source and its list of autocast ops.
"""

from collections.abc import Callable

from torch import nn

from ampsuite.case import CORRECT, Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def fit(run: Run, spectral_norm: Callable[[nn.Module], nn.Module]) -> Steps:
    model, batches = regression(run, spectral_norm(nn.Linear(32, 32)))
    yield from train(run, model, batches, sgd(model), run.scaler())


def uses_the_parametrization(run: Run) -> Steps:
    yield from fit(run, spectral_norm=nn.utils.parametrizations.spectral_norm)


def uses_the_hook(run: Run) -> Steps:
    yield from fit(run, spectral_norm=nn.utils.spectral_norm)


CASE = Case(
    Scenario(
        "linear",
        uses_the_parametrization,
        uses_the_hook,
        cause="torch-bug",
        fix="Use `torch.nn.utils.spectral_norm` instead of the parametrization.",
        expect={"1.13": CORRECT, "2.3": symptoms.mixed_dtypes("forward"), "2.4": CORRECT},
        needs=[needs.cuda],
    ),
    sources=["https://github.com/pytorch/pytorch/issues/125544"],
)
