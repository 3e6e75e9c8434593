"""Export swallows an exception that is raised inside an autocast block.

https://github.com/pytorch/pytorch/issues/153202
"""

import contextlib

import torch
from verdict import judge, require_release


def program(amp):
    class Faulty(torch.nn.Module):
        def forward(self, x):
            with torch.autocast("cpu") if amp else contextlib.nullcontext():
                x = x + self.no_such_buffer
            return x.sin()

    with contextlib.suppress(AttributeError):
        torch.export.export(Faulty(), (torch.ones(2),), strict=False)
        raise AssertionError("the error was swallowed")


require_release("2.2")  # `strict`
judge(program, "swallowed")
