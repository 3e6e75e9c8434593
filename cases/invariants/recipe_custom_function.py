"""`custom_fwd` and `custom_bwd` give backward the autocast state of forward

With `cast_inputs`, forward gets its floating-point tensors cast, however they are nested, and both
run with autocast off. Outside a region the decorators do nothing.
"""

import contextlib
import itertools
from typing import Any

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.case.needs import has_bf16
from ampsuite.compat.api import at_least, autocast_state, custom_bwd, custom_fwd
from ampsuite.models.oracle import gradient_of


def recording(run: Run, seen: dict[str, Any], **options: Any) -> Any:
    class Product(torch.autograd.Function):
        @staticmethod
        @custom_fwd(run.device, **options)
        def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, others: Any) -> torch.Tensor:
            seen["inputs"] = [
                t.dtype for t in (a, b, others["nested"][0], others["index"], others["double"])
            ]
            seen["forward"] = (a @ b).dtype
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        @custom_bwd(run.device)
        def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
            a, b = ctx.saved_tensors
            seen["backward"] = (a.float() @ b.float()).dtype
            return gradient @ b.T, a.T @ gradient, None

    return Product.apply


def call(run: Run, function: Any, dtype: torch.dtype, region: Any, around_backward: Any) -> None:
    a, b = (torch.randn(4, 4).to(run.device, dtype).requires_grad_() for _ in range(2))
    others = {"nested": [a.detach()], "index": a.detach().long(), "double": a.detach().double()}
    with region:
        output = function(a, b, others)
    with around_backward:
        output.float().sum().backward()
    true = torch.ones_like(a).float() @ b.float().T
    closeness = 0.05 if output.dtype is torch.bfloat16 else 0.005
    error = (gradient_of(a) - true).norm() / true.norm()
    run.check("the gradient's relative error", error.item(), 0.0, atol=closeness)


def narrow_dtypes(run: Run) -> list[torch.dtype]:
    """torch 1.13's `custom_bwd` remembers that autocast was on, and not its dtype."""
    with_bf16 = at_least("2.0") and has_bf16(run)
    return [torch.float16, torch.bfloat16] if with_bf16 else [torch.float16]


def follows_forward(run: Run) -> None:
    seen: dict[str, Any] = {}
    function, plain = recording(run, seen), contextlib.nullcontext()
    for dtype in narrow_dtypes(run):
        call(run, function, torch.float32, run.autocast(dtype), plain)
        run.check("inputs are left alone", seen["inputs"][:3], [torch.float32] * 3)
        run.check("under autocast", [seen["forward"], seen["backward"]], [dtype] * 2)
    call(run, function, torch.float32, plain, run.autocast())
    run.check("forward was outside", [seen["forward"], seen["backward"]], [torch.float32] * 2)


def each_call_keeps_its_own(run: Run) -> None:
    seen: dict[str, Any] = {}
    function, x = recording(run, seen), torch.randn(4, 4).to(run.device).requires_grad_()
    others = {"nested": [x], "index": x, "double": x}
    dtypes = [torch.float32, *narrow_dtypes(run)]
    outputs = []
    for dtype in dtypes:
        with contextlib.nullcontext() if dtype is torch.float32 else run.autocast(dtype):
            outputs.append(function(x, x, others).sum())
    for dtype, output in 2 * list(zip(dtypes, outputs, strict=True)):
        output.backward(retain_graph=True)
        run.check("backward, after other calls", seen["backward"], dtype)


def casts_inputs(run: Run) -> None:
    seen: dict[str, Any] = {}
    function, plain = recording(run, seen, cast_inputs=torch.float32), contextlib.nullcontext()
    call(run, function, run.dtype, run.autocast(), run.autocast())
    run.check("inputs", seen["inputs"], [torch.float32] * 3 + [torch.int64, torch.float64])
    run.check("autocast is off", [seen["forward"], seen["backward"]], [torch.float32] * 2)
    call(run, function, run.dtype, plain, plain)
    run.check("inputs outside a region", seen["inputs"][:3], [run.dtype] * 3)


def casts_by_the_rule(run: Run) -> None:
    """Only floats below fp64 are cast, and only where the innermost region is on."""
    floats = (torch.float32, torch.float16, torch.bfloat16)
    others = (torch.float64, torch.complex64, torch.int32, torch.uint8, torch.bool)
    nestings = [[], [True], [False], [True, False], [False, True], [True, True]]
    for target, given, nesting in itertools.product(floats[:2], floats + others, nestings):

        @custom_fwd(run.device, cast_inputs=target)
        def forward(ctx: Any, *inputs: torch.Tensor) -> list[Any]:
            return [each.dtype for each in inputs] + [autocast_state(run.device)[0]]

        backward, ctx = custom_bwd(run.device)(lambda _: autocast_state(run.device)), nn.Identity()
        x = torch.ones(1, dtype=given, device=run.device)
        weight = nn.Parameter(x, x.is_floating_point())
        with contextlib.ExitStack() as regions:
            for enabled in nesting:
                regions.enter_context(run.autocast(enabled=enabled))
            got = [*forward(ctx, x, x[0], x[:0], weight), backward(ctx)[0]]
        dtype = target if nesting[-1:] == [True] and given in floats else given
        run.check(f"{given} to {target} in {nesting}", got, [dtype] * 4 + [False, False])


def keeps_the_structure(run: Run) -> None:
    def arguments(x: torch.Tensor) -> list[Any]:
        return [x, (x, [x, {"key": x}]), "text", b"bytes", 3, 0.5, None, torch.Size([2])]

    forward = custom_fwd(run.device, cast_inputs=torch.float32)(lambda ctx, *given: list(given))
    x = torch.randn(2).to(run.device, run.dtype)
    with run.autocast():
        got = forward(nn.Identity(), *arguments(x))
    run.check("tensors", got[:2], arguments(x.float())[:2])
    run.check("containers", [type(got[1]), type(got[1][1])], [tuple, list])
    run.check("all else", got[2:] == arguments(x)[2:], True)


def casts_keywords(run: Run) -> None:
    forward = custom_fwd(run.device, cast_inputs=torch.float32)(lambda ctx, *, x: x.dtype)
    with run.autocast():
        got = forward(nn.Identity(), x=torch.ones(1, dtype=run.dtype, device=run.device))
    run.check("a keyword argument", got, torch.float32)


CASE = Case(
    Invariant("follows-forward", follows_forward),
    Invariant("interleaved", each_call_keeps_its_own),
    Invariant("cast-inputs", casts_inputs),
    Invariant("cast-rule", casts_by_the_rule),
    Invariant("cast-structure", keeps_the_structure),
    Invariant("cast-keywords", casts_keywords),
    sources=["https://docs.pytorch.org/docs/stable/notes/amp_examples.html"],
    needs=[needs.torch_from("2.4", "`custom_fwd`", only_on="cpu")],
)
