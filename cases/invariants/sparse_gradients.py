"""Sparse gradients are unscaled and checked like dense ones

An embedding's gradient may name a row more than once. The oracle is the same table with dense
gradients and no scaler.
"""

import math

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run
from ampsuite.models.oracle import gradient_of, new_weights


def embedding(run: Run) -> None:
    table, dense = nn.Embedding(10, 4, sparse=True).to(run.device), new_weights(run, 3)[0]
    optimizer = getattr(torch.optim, run.variant)([table.weight, dense], lr=0.1)
    references = [each.detach().clone().requires_grad_() for each in (table.weight, dense)]
    oracle = getattr(torch.optim, run.variant)(references, lr=0.1)
    scaler = run.scaler()
    rows = torch.tensor([1, 7, 1, 3], device=run.device)
    for step in range(6):
        slopes = torch.randn(4, 4).to(run.device)
        overflow = step in (2, 4)
        if overflow:
            slopes[step - 1, 3] = math.inf
        optimizer.zero_grad(set_to_none=True)
        oracle.zero_grad(set_to_none=True)
        scaler.scale((table(rows) * slopes).sum() + dense.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if not overflow:
            ((references[0][rows] * slopes).sum() + references[1].sum()).backward()
            run.check(
                "the gradient", gradient_of(table.weight).to_dense(), references[0].grad, atol=1e-6
            )
            run.check("it stays sparse", gradient_of(table.weight).is_sparse, True)
            oracle.step()
        run.check(f"weights after step {step}", [table.weight, dense], references, atol=1e-5)
    run.check("the scale after two overflows", scaler.get_scale(), 256.0)


def only_sparse(run: Run) -> None:
    table = nn.Embedding(10, 4, sparse=True).to(run.device)
    scaler = run.scaler()
    optimizer, expected = (
        torch.optim.SparseAdam(list(table.parameters()), lr=0.1, eps=1.0),
        table.weight.detach().clone(),
    )
    scaler.scale(table(torch.tensor([2], device=run.device)).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    expected[2] -= (
        0.1 * 0.001**0.5 / (0.001**0.5 + 1.0)
    )  # SparseAdam's first step on a gradient of 1
    run.check("the weights", table.weight.detach(), expected, atol=1e-6)


CASE = Case(
    Invariant("beside-dense", embedding, variants=["SGD", "Adagrad"]),
    Invariant("sparse-adam", only_sparse),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
