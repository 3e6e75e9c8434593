"""Generated programs: small ones of every kind, and seeded mixtures that can be shrunk."""

import random
from collections.abc import Iterator

import torch

from ampsuite.sweep.source import indented
from ampsuite.sweep.subjects.model import Origin, Sample, Statement, Subject, x

NAME = "torch.autocast"
_SEED = 0
_MIXTURES = 24

Program = tuple[Statement, ...]

_MATMUL = "ys.append((a @ self.weight).sin())"
_NEW_SPELLING = hasattr(torch, "get_autocast_dtype")
_MEMBERS = {
    "self.linear": "net.linear = torch.nn.Linear(8, 8)",
    "self.weight": "net.weight = torch.nn.Parameter(torch.randn(8, 8))",
}


def _function(cast_inputs: bool, setup_context: bool) -> tuple[str, ...]:
    """A matmul as a custom function, in each of the documented styles."""
    saving = ["def forward(ctx, x, w): ctx.save_for_backward(x, w); return x @ w"]
    if setup_context:
        saving = [
            "def forward(x, w): return x @ w",
            "@staticmethod",
            "def setup_context(ctx, inputs, output): ctx.save_for_backward(*inputs)",
        ]
    methods = [
        "@staticmethod",
        f"@torch.amp.custom_fwd(device_type=DEVICE{', cast_inputs=torch.float32' * cast_inputs})",
        *saving,
        "@staticmethod",
        "@torch.amp.custom_bwd(device_type=DEVICE)",
        "def backward(ctx, g): x, w = ctx.saved_tensors; return g @ w.T, x.T @ g",
    ]
    return ("class Product(torch.autograd.Function):", *indented(methods))


_FUNCTIONS = (
    {
        "custom_fwd": _function(cast_inputs=False, setup_context=False),
        "cast_inputs": _function(cast_inputs=True, setup_context=False),
        "setup_context": _function(cast_inputs=False, setup_context=True),
    }
    if hasattr(torch.amp, "custom_fwd")
    else {}
)

# A line, and what it is in the twin that has no autocast, if that is something else.
_LINES: dict[str, tuple[str, ...]] = {
    "matmul": (_MATMUL,),
    "linear": ("ys.append(self.linear(a).sin())",),
    "loss": ("ys.append(torch.nn.functional.mse_loss(a @ self.weight, a))",),
    "cat": ("ys.append(torch.cat([a @ self.weight, a]))",),
    "in_place": ("ys.append((a @ self.weight).add_(a))",),
    "cast": ("ys.append((a @ self.weight).float() @ self.weight)",),
    "graph_break": ("ys.append(a @ self.weight * len(a[0].tolist()))",),
    "clear_cache": ("torch.clear_autocast_cache()",),
    # The values decide, so it is raised when the program runs and not when it is traced.
    "error": ("ys.append(torch.linalg.cholesky(-(a[:1, :1] ** 2)))",),
    **dict.fromkeys(_FUNCTIONS, ("ys.append(Product.apply(a, self.weight).sin())", _MATMUL)),
}


def _with(manager: str) -> tuple[str, ...]:
    return (f"with {manager}:", "BODY")


def _switched(getter: str, setter: str, value: str, device: str = "DEVICE") -> tuple[str, ...]:
    """Sets a part of the state by hand, and puts it back. N keeps nested blocks' names apart."""
    before = f"{device}, " * bool(device)
    return (
        f"wasN = torch.{getter}({device})",
        f"torch.{setter}({before}{value})",
        "try:",
        "BODY",
        f"finally: torch.{setter}({before}wasN)",
    )


# The twin has the blocks of this table, and the contents alone of the next.
_PLAIN_BLOCKS = {
    "no_grad": _with("torch.no_grad()"),
    "inference_mode": _with("torch.inference_mode()"),
    "caught": ("try:", "BODY", "    raise ValueError", "except ValueError: pass"),
}
_AMP_BLOCKS = {
    "bf16": _with("torch.autocast(DEVICE, torch.bfloat16)"),
    "fp16": _with("torch.autocast(DEVICE, torch.float16)"),
    "fp32": _with("torch.autocast(DEVICE, torch.float32)"),
    "default": _with("torch.autocast(DEVICE)"),
    "disabled": _with("torch.autocast(DEVICE, enabled=False)"),
    "uncached": _with("torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False)"),
    "old_spelling": _with("getattr(torch, DEVICE).amp.autocast()"),
    "decorator": ("@torch.autocast(DEVICE, torch.bfloat16)", "def partN():", "BODY", "partN()"),
    "set_cache": _switched("is_autocast_cache_enabled", "set_autocast_cache_enabled", "False", ""),
    "set_cpu_enabled": _switched("is_autocast_cpu_enabled", "set_autocast_cpu_enabled", "True", ""),
    "entered": (
        "wasN = torch.autocast(DEVICE, torch.bfloat16)",
        "wasN.__enter__()",
        "try:",
        "BODY",
        "finally: wasN.__exit__(None, None, None)",
    ),
}
if _NEW_SPELLING:
    _AMP_BLOCKS["set_disabled"] = _switched("is_autocast_enabled", "set_autocast_enabled", "False")
    _AMP_BLOCKS["set_enabled"] = _switched("is_autocast_enabled", "set_autocast_enabled", "True")
    _AMP_BLOCKS["set_dtype"] = _switched(
        "get_autocast_dtype", "set_autocast_dtype", "torch.float16"
    )
_BLOCKS = _PLAIN_BLOCKS | _AMP_BLOCKS
_USUAL_BLOCKS = [name for name in ("bf16", "disabled", "set_disabled") if name in _BLOCKS]
TURN_ON = ("bf16", "old_spelling", "decorator", "entered", "set_enabled", "set_cpu_enabled")


def _lines(program: Program, plain: bool, depth: int = 0) -> Iterator[str]:
    for statement in program:
        if statement.feature in _LINES:
            yield _LINES[statement.feature][-1 if plain else 0]
        elif plain and statement.feature in _AMP_BLOCKS:
            yield from _lines(statement.inner, plain, depth)
        else:
            for line in _BLOCKS[statement.feature]:
                if line == "BODY":
                    yield from indented(_lines(statement.inner, plain, depth + 1))
                else:
                    yield line.replace("wasN", f"was{depth}").replace("partN", f"part{depth}")


def features(program: Program) -> frozenset[str]:
    return frozenset().union(*({each.feature} | features(each.inner) for each in program))


def length(program: Program) -> int:
    return sum(1 + length(each.inner) for each in program)


def rendered(program: Program) -> Sample:
    body, plain = (("ys = []", *_lines(program, p), "return tuple(ys)") for p in (False, True))
    members = tuple(line for name, line in _MEMBERS.items() if name in "".join(body))
    prologue = next((_FUNCTIONS[name] for name in _FUNCTIONS if name in features(program)), ())
    return Sample(body, (x(4, 8),), members, prologue, program, plain)


def _reductions(program: Program) -> Iterator[Program]:
    for at, statement in enumerate(program):
        before, after = program[:at], program[at + 1 :]
        if len(program) > 1:
            yield before + after
        if statement.inner:
            yield before + statement.inner + after
            for inner in _reductions(statement.inner):
                yield (*before, Statement(statement.feature, inner), *after)
        # A commoner line or block in its place, so that one bug shrinks to one program.
        for usual in _USUAL_BLOCKS if statement.inner else ("matmul",):
            if usual == statement.feature:
                break
            yield (*before, Statement(usual, statement.inner), *after)


def smaller(program: Program) -> Iterator[Sample]:
    return map(rendered, _reductions(program))


def _mixture(chance: random.Random, depth: int) -> Program:
    # Fewer errors and functions than other lines: the one hides the rest, the others share a name.
    lines = [name for name in _LINES if name not in ("error", "setup_context", "cast_inputs")]
    return tuple(
        Statement(chance.choice(list(_BLOCKS)), _mixture(chance, depth - 1))
        if depth and chance.random() < 0.6
        else Statement(chance.choice(lines))
        for _ in range(2 if depth == 2 else chance.randint(1, 2))
    )


def _programs() -> Iterator[Program]:
    matmul, linear = Statement("matmul"), Statement("linear")
    for name in _LINES:
        yield (Statement("bf16", (Statement(name), matmul)),)
    for name in _BLOCKS:
        yield (Statement(name, (matmul,)),)
    for name in ("no_grad", "inference_mode", "fp16", "disabled", "uncached"):
        yield (Statement(name, (linear,)), linear)  # one weight under two states
        yield (linear, Statement(name, (linear,)))
    for outer, inner in [("fp16", "default"), ("disabled", "default"), ("bf16", "disabled")]:
        yield (Statement(outer, (Statement(inner, (matmul,)), linear)),)
    for name in ("disabled", "fp16"):
        yield (Statement(name, (Statement("graph_break"), matmul)), linear)
    chance = random.Random(_SEED)
    for _ in range(_MIXTURES):
        yield _mixture(chance, depth=2)


def subjects() -> list[Subject]:
    return [Subject(NAME, Origin.PROGRAM, (rendered(program),)) for program in _programs()]
