"""`ThroughputBenchmark`'s threads do not run in the caller's autocast dtype.

https://github.com/pytorch/pytorch/issues/144461
"""

import torch
from torch.utils import ThroughputBenchmark
from verdict import judge, require_release


def program(amp):
    layer, seen = torch.nn.Linear(2, 2), set()
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    with torch.autocast("cpu", dtype=torch.float16, enabled=amp, cache_enabled=False):
        layer(torch.ones(2))
        benchmark = ThroughputBenchmark(layer)
        benchmark.add_input(torch.ones(2))
        benchmark.benchmark(num_calling_threads=1, num_warmup_iters=1, num_iters=1)
    assert len(seen) == 1, "another dtype"


require_release("2.2")  # fp16 autocast on the CPU
judge(program, "another dtype")
