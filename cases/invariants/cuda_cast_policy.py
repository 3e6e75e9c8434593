"""Which ops CUDA's autocast handles, and the dtype that the common ones yield

Neither needs a GPU: the list is in the wheel, and fake CUDA tensors follow the real policy. Both
are recorded as facts, so `ampsuite compare` shows when a release moves an op. The ops that torch's
documentation names must also be where it says.
"""

from collections.abc import Callable

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.cuda import cuda_autocast_ops

F = torch.nn.functional
HALF, FLOAT = torch.float16, torch.float32

# Each takes two 4x4 tensors. The dtype is the documented one, or None if it is only recorded.
FROM_FP32: dict[str, tuple[Callable[..., torch.Tensor], torch.dtype | None]] = {
    "mm": (torch.mm, HALF),
    "matmul": (torch.matmul, HALF),
    "linear": (F.linear, HALF),
    "addmm": (lambda a, b: torch.addmm(a, a, b), HALF),
    "bmm": (lambda a, b: torch.bmm(a.unsqueeze(0), b.unsqueeze(0)), HALF),
    "einsum": (lambda a, b: torch.einsum("ij,jk->ik", a, b), None),
    "prelu": (lambda a, b: F.prelu(a, b.new_empty(1)), HALF),
    "add": (torch.add, FLOAT),
}
FROM_FP16: dict[str, tuple[Callable[..., torch.Tensor], torch.dtype | None]] = {
    "softmax": (lambda a, b: a.softmax(1), FLOAT),
    "log_softmax": (lambda a, b: a.log_softmax(1), FLOAT),
    "layer_norm": (lambda a, b: F.layer_norm(a, [4]), FLOAT),
    "group_norm": (lambda a, b: F.group_norm(a, 2), FLOAT),
    "exp": (lambda a, b: a.exp(), FLOAT),
    "log": (lambda a, b: a.log(), FLOAT),
    "pow": (lambda a, b: a**2, FLOAT),
    "rsqrt": (lambda a, b: a.rsqrt(), FLOAT),
    "sum": (lambda a, b: a.sum(), FLOAT),
    "cumsum": (lambda a, b: a.cumsum(0), FLOAT),
    "softplus": (lambda a, b: F.softplus(a), FLOAT),
    "mse_loss": (F.mse_loss, FLOAT),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, FLOAT),
    "mul": (torch.mul, HALF),
    "relu": (lambda a, b: a.relu(), HALF),
    "mean": (lambda a, b: a.mean(), None),
    "sqrt": (lambda a, b: a.sqrt(), None),
    "sigmoid": (lambda a, b: a.sigmoid(), None),
    "gelu": (lambda a, b: F.gelu(a), None),
    "logsumexp": (lambda a, b: a.logsumexp(1), None),
}


def handled_ops(run: Run) -> None:
    ops = cuda_autocast_ops()
    for op in ops:
        run.facts[op] = "handled"
    run.note(ops_handled=len(ops))
    names = {op.partition(".")[0] for op in ops}
    for name in ("conv2d", "mm", "linear", "softmax", "layer_norm", "sum", "binary_cross_entropy"):
        run.check(f"{name} is handled", name in names, True)


def result_dtypes(run: Run) -> None:
    for given, ops in ((FLOAT, FROM_FP32), (HALF, FROM_FP16)):
        inputs = [torch.ones(4, 4, dtype=given, device=run.device)] * 2
        for name, (op, documented) in ops.items():
            if run.device == "cuda":
                with run.autocast():
                    dtype = op(*inputs).dtype
            else:
                dtype = run.on_fake_cuda(op, *inputs)
            run.facts[f"{name}({given})".replace("torch.", "")] = str(dtype).replace("torch.", "")
            if documented:
                run.check(f"{name} gives {dtype}, and not {documented}", dtype == documented, True)


CASE = Case(
    Invariant("handled-ops", handled_ops, needs=[needs.cpu]),
    Invariant("result-dtypes", result_dtypes, needs=[needs.cuda_policy]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
