"""Dynamo cannot compile its own graph of an autocast block.

https://github.com/pytorch/pytorch/issues/166267
"""

import contextlib

import torch
from verdict import judge, require


def program(amp):
    def forward(x):
        with torch.autocast("cpu") if amp else contextlib.nullcontext():
            return x @ x

    graphs, x = [], torch.ones(2, 2)
    torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph.forward)(x)
    torch.compile(lambda x: graphs[0].forward(x), backend="eager", fullgraph=True)(x)


require("torch.compile")
judge(program, "enter_(functional_)?autocast|autocast.* state changed")
