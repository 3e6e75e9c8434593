"""CUDA's autocast refuses `binary_cross_entropy`

The gradient of BCE on probabilities does not fit fp16, so CUDA's autocast raises. The CPU's casts
to fp32 instead, which is why code that passed on a laptop fails on the GPU. Use the loss that
takes logits. Without a GPU, the refusal is shown on fake CUDA tensors.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.toy import regression, sgd


def classify(run: Run, criterion: Callable[..., torch.Tensor]) -> Steps:
    model, batches = regression(run)
    batches = ([x, (y > 0).float()] for x, y in batches)
    optimizer, scaler = sgd(model, lr=0.5), run.scaler()
    for x, y in batches:
        optimizer.zero_grad(set_to_none=True)
        with run.autocast():
            logits = model(x)
            if run.device != "cuda" and run.scaling:  # let CUDA's autocast see the same call
                run.on_fake_cuda(criterion, logits, y)
            loss = criterion(logits, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def takes_probabilities(run: Run) -> Steps:
    yield from classify(run, criterion=lambda logits, y: binary_cross_entropy(logits.sigmoid(), y))


def takes_logits(run: Run) -> Steps:
    yield from classify(run, criterion=binary_cross_entropy_with_logits)


CASE = Case(
    Scenario(
        "bce",
        takes_probabilities,
        takes_logits,
        cause="unsafe-op",
        fix="Pass the logits to `binary_cross_entropy_with_logits`.",
        expect=Raises(RuntimeError, "unsafe to autocast", "binary_cross_entropy"),
        needs=[needs.cuda_policy],
        steps=12,
    ),
    sources=["https://github.com/graphnet-team/graphnet/issues/846"],
)
