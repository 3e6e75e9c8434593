"""`torch.sparse.mm` fails in backward under autocast

Autocast has no rule for it, but casts the product inside it. Autograd does not see those casts, so
backward multiplies the fp32 sparse matrix by a 16-bit gradient. A graph convolution is enough. Up
to torch 2.3 the forward pass fails first, for want of a 16-bit kernel. Multiply with autocast off.
"""

import torch
from torch import nn

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd


def ring(nodes: int) -> torch.Tensor:
    """The sparse adjacency matrix of a ring, whose nodes are the rows of a batch."""
    own = torch.eye(nodes)
    return (own + own.roll(1, 0) / 8).to_sparse()


def multiplies_under_autocast(run: Run) -> Steps:
    class GraphConvolution(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.sparse.mm(ring(len(x)), x)

    model, batches = regression(run, GraphConvolution())
    yield from train(run, model, batches, sgd(model), run.scaler())


def multiplies_in_fp32(run: Run) -> Steps:
    class GraphConvolution(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            with torch.autocast("cpu", enabled=False):
                return torch.sparse.mm(ring(len(x)), x.float())

    model, batches = regression(run, GraphConvolution())
    yield from train(run, model, batches, sgd(model), run.scaler())


CASE = Case(
    Scenario(
        "graph-convolution",
        multiplies_under_autocast,
        multiplies_in_fp32,
        cause="torch-bug",
        fix="Call `torch.sparse.mm` with autocast off, on fp32 operands.",
        expect={
            "1.13": Raises(RuntimeError, "not implemented for '(Half|BFloat16)'", "forward"),
            "2.4": symptoms.mixed_dtypes("backward|_engine_run_backward"),
        },
        needs=[needs.cpu],
        steps=12,
    ),
    sources=["https://github.com/pytorch/pytorch/issues/144040"],
)
