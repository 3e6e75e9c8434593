"""Autocast runs each op in its documented precision, and leaves the ineligible alone

An op on the low-precision list equals the same op on inputs cast by hand, and one on the fp32 list
equals it on inputs widened by hand. That holds for inputs in mixed dtypes, strided or beyond fp16's
range, with or without a graph. These ops are on the same list for the CPU and for CUDA.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.models.oracle import narrow_dtypes

F = torch.nn.functional
Op = tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]
M, B, V = (4, 4), (2, 4, 4), (4,)

LOW_PRECISION: dict[str, Op] = {
    "mm": (torch.mm, [M, M]),
    "matmul": (torch.matmul, [B, M]),
    "@": (lambda a, b: a @ b, [M, M]),
    "bmm": (torch.bmm, [B, B]),
    "addmm": (torch.addmm, [M, M, M]),
    "baddbmm": (torch.baddbmm, [B, B, B]),
    "addbmm": (torch.addbmm, [M, B, B]),
    "linear": (F.linear, [M, M, V]),
    "conv1d": (F.conv1d, [B, (3, 4, 2)]),
    "conv2d": (F.conv2d, [(1, *B), (3, 2, 2, 2)]),
    "conv3d": (F.conv3d, [(1, 1, *B), (2, 1, 2, 2, 2)]),
}
FP32: dict[str, Op] = {
    "mse_loss": (F.mse_loss, [M, M]),
    "l1_loss": (F.l1_loss, [M, M]),
    "smooth_l1_loss": (F.smooth_l1_loss, [M, M]),
    "huber_loss": (F.huber_loss, [M, M]),
    "kl_div": (lambda a, b: F.kl_div(a, b, reduction="sum", log_target=True), [M, M]),
    "soft_margin_loss": (lambda a: F.soft_margin_loss(a, a.detach().sign()), [M]),
    "poisson_nll_loss": (F.poisson_nll_loss, [M, M]),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, [M, M]),
    "nll_loss": (lambda a: F.nll_loss(a, torch.arange(4, device=a.device)), [M]),
    "cdist": (torch.cdist, [M, M]),
    "prod": (torch.prod, [V]),
}


def compare(
    run: Run, ops: dict[str, Op], given: torch.dtype, runs_in: torch.dtype, narrow: torch.dtype
) -> None:
    for name, (op, shapes) in ops.items():
        inputs = [torch.randn(shape).to(run.device, given).requires_grad_() for shape in shapes]
        with run.autocast(narrow):
            output = op(*inputs)
        expected = op(*(each.to(runs_in) for each in inputs))
        run.check(name, output, expected)
        gradients = [torch.autograd.grad(each.float().sum(), inputs) for each in (output, expected)]
        run.check(f"{name}'s gradients", gradients[0], gradients[1])
        for what, changed, mode in variations([each.detach() for each in inputs], narrow):
            with mode(), run.autocast(narrow):
                output = op(*changed)
            run.check(f"{name} {what}", output, op(*(each.to(runs_in) for each in changed)))


def variations(
    inputs: list[torch.Tensor], narrow: torch.dtype
) -> Iterator[tuple[str, list[torch.Tensor], Any]]:
    plain = contextlib.nullcontext
    yield "under no_grad", inputs, torch.no_grad
    yield "under inference_mode", inputs, torch.inference_mode
    for factor in (1e-7, 300.0, 1e5):
        yield f"times {factor}", [inputs[0] * factor, *inputs[1:]], plain
    for value in (math.inf, -math.inf, math.nan):
        overflowed = inputs[-1].clone()
        overflowed[0] = value
        yield f"with {value}", [*inputs[:-1], overflowed], plain
    strided = [each.repeat_interleave(2, -1)[..., ::2] for each in inputs]
    yield "on strided inputs", strided, plain
    if inputs[0].dtype is not torch.float64:
        other = narrow if inputs[0].dtype is torch.float32 else torch.float32
        for index, each in enumerate(inputs):
            mixed = [*inputs[:index], each.to(other), *inputs[index + 1 :]]
            yield f"with input {index} in {other}", mixed, plain


def low_precision(run: Run) -> None:
    for narrow in narrow_dtypes(run):
        compare(run, LOW_PRECISION, torch.float32, narrow, narrow)


def fp32(run: Run) -> None:
    for narrow in narrow_dtypes(run):
        for given in (narrow, torch.float32):
            compare(run, FP32, given, torch.float32, narrow)


def layers_and_losses(run: Run) -> None:
    layers: dict[str, Op] = {
        "attention": (F.scaled_dot_product_attention, [B, B, B]),
        "masked attention": (F.scaled_dot_product_attention, [B, B, B, M]),
        "conv_transpose1d": (F.conv_transpose1d, [B, (4, 3, 2)]),
        "prelu": (F.prelu, [B, V]),
    }
    compare(run, layers, torch.float32, run.dtype, run.dtype)
    wide, labels = torch.randn(B).to(run.device), torch.arange(4, device=run.device)
    a, b = wide.to(run.dtype)
    with run.autocast():
        run.check("einsum", torch.einsum("bij,bjk->bik", wide, wide).dtype, run.dtype)
        losses = {
            "cross_entropy": F.cross_entropy(a, labels),
            "cosine_embedding_loss": F.cosine_embedding_loss(a, b, labels.sign()),
            "hinge_embedding_loss": F.hinge_embedding_loss(a, b),
            "margin_ranking_loss": F.margin_ranking_loss(a, b, b),
            "multi_margin_loss": F.multi_margin_loss(a, labels),
            "triplet_margin_loss": F.triplet_margin_loss(a, b, -b),
        }
    for name, loss in losses.items():
        run.check(name, loss.dtype, torch.float32)


def widest_and_unlisted(run: Run) -> None:
    wide = torch.randn(M).to(run.device)
    narrow = wide.to(run.dtype)
    ops: dict[str, Any] = {
        "cat": lambda *pair: torch.cat(pair),
        "stack": lambda *pair: torch.stack(pair),
        "add": torch.add,
        "mul": torch.mul,
        "relu": lambda a, b: (a - b).relu(),
    }
    for (name, op), a, b in itertools.product(ops.items(), (wide, narrow), (wide, narrow)):
        widest = torch.result_type(a, b)
        with run.autocast():
            output = op(a, b)
        run.check(f"{name} of {a.dtype} and {b.dtype}", output, op(a.to(widest), b.to(widest)))


def ineligible(run: Run) -> None:
    x = torch.randn(M).to(run.device)
    double, whole, product = x.double(), (x * 1000).long().cpu(), x @ x
    expected = [double @ double, whole @ whole, product, product + x]
    with run.autocast():
        got = [
            double @ double,
            whole @ whole,
            torch.mm(x, x, out=torch.empty_like(x)),
            x.clone().addmm_(x, x),
        ]
        run.check("an explicit dtype", x.prod(dtype=torch.float64).dtype, torch.float64)
    run.check("fp64, integers, out= and in-place", got, expected, atol=1e-5)


def fp64_is_left_alone(run: Run) -> None:
    compare(run, LOW_PRECISION | FP32, torch.float64, torch.float64, run.dtype)


def keeps_its_range(run: Run) -> None:
    with run.autocast():
        for value, expected in (
            (300.0, math.inf),
            (-300.0, math.inf),
            (1e-5, 0.0),
            (math.nan, math.nan),
        ):
            x = torch.full((1, 1), value, device=run.device)
            squares = torch.cat([x @ x, F.linear(x, x)])
            run.check(f"{value} squared", squares, torch.full_like(squares, expected))


CASE = Case(
    Invariant("low-precision", low_precision),
    Invariant("fp32", fp32),
    Invariant("layers-and-losses", layers_and_losses, needs=[needs.torch_from("2.3", "this list")]),
    Invariant("widest-and-unlisted", widest_and_unlisted),
    Invariant("ineligible", ineligible),
    Invariant("fp64", fp64_is_left_alone),
    Invariant("fp16-range", keeps_its_range, needs=[needs.fp16]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
