"""`register_autocast` hands a custom op a generator in place of its dictionary.

https://github.com/pytorch/pytorch/pull/181127
"""

import torch
from verdict import judge, require


def program(amp):
    with torch.autocast("cpu", enabled=amp):
        torch.ops.bench.pick({"x": torch.ones(2)}, torch.ones(2))


require("torch.library.register_autocast")
torch.library.define("bench::pick", "(Dict(str, Tensor) named, Tensor other) -> Tensor")
torch.library.impl("bench::pick", "cpu", lambda named, other: named["x"] + other)
torch.library.register_autocast("bench::pick", "cpu", torch.bfloat16)
judge(program, "generator")
