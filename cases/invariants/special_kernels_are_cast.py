"""Recurrent cells and detection ops take a 16-bit input beside fp32 operands

Each has a CUDA kernel of its own, which once refused that under autocast. Both were fixed before
torch 1.13. The result is that of fp32, to within rounding.
"""

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run, needs


def cell(run: Run) -> None:
    layer = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[run.variant](8, 16).to(run.device)
    x = torch.randn(4, 8, device=run.device).to(run.dtype)
    with run.autocast():
        state = layer(x)
    run.check_close("the state", state, layer(x.float()))


def regions(run: Run) -> None:
    from torchvision.ops import roi_align

    features = torch.randn(1, 4, 16, 16, device=run.device).to(run.dtype)
    boxes = [torch.tensor([[1.0, 2.0, 9.0, 12.0]], device=run.device)]
    with run.autocast():
        pooled = roi_align(features, boxes, 4)
    run.check_close("the regions", pooled, roi_align(features.float(), boxes, 4))


CASE = Case(
    Invariant("cell", cell, variants=["gru", "lstm"]),
    Invariant(
        "roi-align",
        regions,
        needs=[needs.torchvision, needs.torch_from("2.2", "its autocast rule", only_on="cpu")],
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/42605",
        "https://github.com/pytorch/pytorch/issues/37735",
    ],
)
