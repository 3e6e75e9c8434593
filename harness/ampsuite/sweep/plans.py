"""Which trials each mode makes of a subject. Cheap ways go wide, and costly ones where AMP acts."""

import functools
import importlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from ampsuite.compat.api import at_least
from ampsuite.compat.op_tracing import autocast_ops
from ampsuite.sweep import ways
from ampsuite.sweep.observe import footprint
from ampsuite.sweep.subjects import programs
from ampsuite.sweep.subjects.model import Origin, Sample, Subject
from ampsuite.sweep.trial import Earlier, Trial, Way, other_half

FP32 = torch.float32
_SMALL_PROGRAM = 4  # statements
_SMALL_SAMPLE = 4  # different ops
# What a model is made of, for the ways that can afford only a few subjects.
BLOCKS = ("torch.nn.Sequential", "torch.nn.TransformerEncoderLayer")
_COMMON = (
    BLOCKS[0],
    *(f"torch.nn.{name}" for name in ("Conv2d", "BatchNorm2d", "MultiheadAttention", "LSTM")),
)
_ruled_ops = functools.cache(autocast_ops)


@functools.cache
def halves(device: str) -> list[torch.dtype]:
    """The dtypes that autocast has on the device, its default first."""
    if device == "cpu":
        return [torch.bfloat16, torch.float16][: 2 if at_least("2.2") else 1]
    return [torch.float16, torch.bfloat16][: 2 if torch.cuda.get_device_capability()[0] >= 8 else 1]


def _trials(
    sample: Sample,
    way: Way,
    device: str,
    operands: str,
    amp: torch.dtype | None = None,
    training: bool = True,
    earlier: Earlier | None = None,
) -> Iterator[Trial]:
    """One for each word of `operands` that gives other dtypes."""
    amp, rest = amp or halves(device)[0], sample.floats - 1
    mixes = {
        "fp32": (FP32, FP32),
        "half": (amp, amp),
        "other": (other_half(amp),) * 2,
        "first": (amp, FP32),
        "rest": (FP32, amp),
    }
    chosen = [(mixes[word][0], *[mixes[word][1]] * rest) for word in operands.split()]
    for dtypes in dict.fromkeys(chosen):
        yield Trial(sample, way, device, amp, dtypes, training, earlier)


def _autocast_acts(sample: Sample, device: str) -> bool:
    return bool(footprint(sample, device).reached & _ruled_ops(device))


def _has_weights(subject: Subject, device: str) -> bool:
    """Weights that autocast casts, and so caches."""
    sample = subject.samples[0]
    return footprint(sample, device).weighted and _autocast_acts(sample, device)


def _programs(
    subject: Subject,
    device: str,
    each_of: Iterable[Way],
    earlier: Iterable[Earlier | None] = (None,),
) -> Iterator[Trial]:
    """Under autocast, and alone: the program's own blocks are then the only ones."""
    for sample, way, before in itertools.product(subject.samples, each_of, earlier):
        for amp in (halves(device)[0], None):
            yield Trial(sample, way, device, amp, (FP32,), earlier=before)


def eager(subject: Subject, device: str) -> Iterator[Trial]:
    if subject.origin == Origin.PROGRAM:
        yield from _programs(subject, device, [ways.EAGER])
        return
    if subject.origin == Origin.OPTIMIZER:
        yield from _optimizer(subject, device)
        return
    first, (default, *second) = subject.samples[0], halves(device)
    for sample in subject.samples:
        thorough = sample is first and subject.origin != Origin.MODEL
        operands = "fp32 half first rest other" if thorough else "fp32 half first"
        yield from _trials(sample, ways.EAGER, device, operands)
        for amp in second:
            operands = (
                "fp32 half first other" if thorough else "first" if sample.members else "half"
            )
            yield from _trials(sample, ways.EAGER, device, operands, amp)
        if sample.members or sample is first:
            yield from _trials(sample, ways.EAGER, device, "fp32 first", default, training=False)
    if subject.origin == Origin.LAYER and _has_weights(subject, device):
        for earlier in (ways.AFTER_NO_GRAD, ways.AFTER_PASS, ways.AFTER_FP32):
            yield from _trials(first, ways.EAGER, device, "fp32", earlier=earlier)
    can_fake = device == "cpu" and torch.version.cuda and at_least("2.4") and not first.members
    if can_fake and footprint(first, device).reached & _ruled_ops("cuda"):
        yield from _trials(first, ways.FAKE_CUDA, device, "fp32 first other", torch.float16)


def _scaler(device: str) -> str:
    """The start of the call that makes one; empty if the release has none for the device."""
    if at_least("2.3"):
        return "torch.amp.GradScaler(DEVICE, "
    return "torch.cuda.amp.GradScaler(" if device == "cuda" else ""


def _optimizer(subject: Subject, device: str) -> Iterator[Trial]:
    for sample in subject.samples:
        # fp16 weights are left out: most optimizers' epsilon is zero there, by design.
        yield Trial(sample, ways.EAGER, device, None, (torch.bfloat16,))
        for unscale, overflow in [(False, 0), (True, 2)] * bool(_scaler(device)):
            yield Trial(
                sample, ways.scaler(_scaler(device), unscale, overflow), device, None, (FP32,)
            )


def _worth_tracing(subject: Subject, device: str) -> bool:
    """Tracing costs a hundred eager calls, so it goes to what is small, and meets two dtypes."""
    first = subject.samples[0]
    if subject.origin == Origin.PROGRAM:
        return programs.length(first.program) <= _SMALL_PROGRAM
    if subject.name in (*BLOCKS, *_COMMON):
        return True
    if len(footprint(first, device).called) > _SMALL_SAMPLE or ".Lazy" in subject.name:
        return False
    if subject.origin == Origin.LAYER:  # one without weights is its function, which is swept
        return bool(subject.name.startswith("torch.nn.") and footprint(first, device).weighted)
    mixes = first.floats > 1 and subject.name.startswith("torch.nn.")
    return subject.origin == Origin.OP and (mixes or _autocast_acts(first, device))


def _telling(sample: Sample, device: str) -> str:
    """fp32 operands show what autocast casts. Where it casts nothing, mixed ones show more."""
    return "fp32" if _autocast_acts(sample, device) else "first"


def _program(sample: Sample, way: Way, device: str) -> Trial:
    """Under autocast, unless it turns autocast on itself."""
    amp = None if sample.program[0].feature in programs.TURN_ON else halves(device)[0]
    return Trial(sample, way, device, amp, (FP32,))


def _is_one_block(sample: Sample, *features: str) -> bool:
    return programs.length(sample.program) == 2 and sample.program[0].feature in features


def _called_again(sample: Sample, device: str) -> Iterator[Trial]:
    """What was compiled under one state, called under another."""
    for amp in (None, *(half for half in halves(device) if half != torch.bfloat16)):
        yield Trial(sample, ways.AOT_EAGER, device, amp, (FP32,), earlier=ways.AFTER_AUTOCAST)
    yield from _trials(sample, ways.AOT_EAGER, device, "fp32", earlier=ways.AFTER_FP32)


def compiled(subject: Subject, device: str) -> Iterator[Trial]:
    first = subject.samples[0]
    if not _worth_tracing(subject, device):
        return
    if subject.origin == Origin.PROGRAM:
        yield _program(first, ways.AOT_EAGER, device)
        if len(first.program) == 1:
            yield Trial(first, ways.DYNAMO, device, None, (FP32,), earlier=ways.AFTER_AUTOCAST)
        if _is_one_block(first, "default", "caught"):
            yield from _called_again(first, device)
        return
    yield from _trials(first, ways.AOT_EAGER, device, _telling(first, device))
    if subject.name.startswith("torch.nn.functional") and first.floats > 2:
        yield from _trials(first, ways.AOT_EAGER, device, "first")
    if subject.name in _COMMON:
        yield from _trials(first, ways.AOT_EAGER, device, "fp32", training=False)
    if subject.name == BLOCKS[0]:
        yield from _trials(first, ways.DYNAMIC, device, "fp32", earlier=ways.AFTER_FP32)


def inductor(subject: Subject, device: str) -> Iterator[Trial]:
    training = subject.name == BLOCKS[0]
    yield from _trials(subject.samples[0], ways.INDUCTOR, device, "fp32", training=training)


def exported(subject: Subject, device: str) -> Iterator[Trial]:
    first = subject.samples[0]
    jit = [ways.JIT_TRACE] * hasattr(torch.jit, "trace")
    export = [ways.EXPORT, ways.STRICT_EXPORT] * at_least("2.2")
    if not _worth_tracing(subject, device):
        return
    if subject.origin == Origin.PROGRAM:
        more = [ways.DECOMPOSED, ways.RELOADED] * _is_one_block(first, "bf16", "disabled")
        for way in jit + (export + more * bool(export) if len(first.program) == 1 else export[:1]):
            yield _program(first, way, device)
        return
    for way in jit + export[:1]:
        yield from _trials(first, way, device, _telling(first, device))
    if subject.name in _COMMON:
        more = [ways.STRICT_EXPORT, ways.DECOMPOSED, ways.EXPORTED_BEFORE] * bool(export)
        more += [ways.JIT_TRACE, ways.JIT_SCRIPT, ways.JIT_FREEZE] * bool(jit)
        for way in [ways.MAKE_FX, ways.SYMBOLIC_TRACE, *more]:
            yield from _trials(first, way, device, "fp32", training=False)


def func(subject: Subject, device: str) -> Iterator[Trial]:
    first = subject.samples[0]
    # torch.func takes no custom function without rules of its own, and no lazy layer.
    if (first.program and first.prologue) or ".Lazy" in subject.name:
        return
    if subject.origin == Origin.PROGRAM:
        yield from _programs(subject, device, [ways.VMAP, ways.GRAD, ways.JVP])
        return
    acts = _autocast_acts(first, device)
    chosen = [ways.VMAP, *[ways.VMAP_ALL] * (len(first.operands) > 1), ways.GRAD, ways.JVP]
    if acts and subject.origin != Origin.MODEL:
        chosen += [*[ways.WEIGHTS_GRAD] * bool(first.members), ways.FUNCTIONALIZE, *ways.COMPOSED]
    for way in chosen:
        for sample in subject.samples[: 3 if acts and way is ways.VMAP else 1]:
            yield from _trials(sample, way, device, "fp32 first" if acts else "first")


def checkpointed(subject: Subject, device: str) -> Iterator[Trial]:
    first = subject.samples[0]
    variants = [ways.REENTRANT, ways.NON_REENTRANT, *[ways.SELECTIVE] * at_least("2.4")]
    if subject.origin == Origin.PROGRAM:
        yield from _programs(subject, device, variants[:2], [None, ways.AFTER_NO_GRAD])
        yield from _programs(subject, device, variants[2:])
        return
    acts = _autocast_acts(first, device)
    for way in variants if acts else variants[:2]:
        yield from _trials(first, way, device, "fp32" if acts else "first")
    if subject.origin == Origin.LAYER and _has_weights(subject, device):
        yield from _trials(first, ways.SEQUENTIAL, device, "fp32")
        for way in variants:
            yield from _trials(first, way, device, "half", halves(device)[-1])
        for way, earlier in itertools.product(variants, [ways.AFTER_PASS, ways.AFTER_NO_GRAD]):
            yield from _trials(first, way, device, "fp32", earlier=earlier)
        if subject.name == BLOCKS[0] and _has_compile():
            yield from _trials(first, ways.COMPILED_CHECKPOINT, device, "fp32")


def distributed(subject: Subject, device: str) -> Iterator[Trial]:
    fsdp = importlib.import_module("torch.distributed.fsdp")
    scaler = _scaler(device)
    sharded = "fsdp.sharded_grad_scaler.ShardedGradScaler(" + "DEVICE, " * at_least("2.3")
    wrappers = [("DDP", ways.DDP, False, scaler)]
    for casts in (False, True):
        wrappers.append(("FSDP", ways.fsdp(device, casts), casts, sharded * bool(scaler)))
        if hasattr(fsdp, "fully_shard"):
            wrappers.append(("FSDP2", ways.fsdp2(casts), casts, scaler))
    for name, texts, casts, its_scaler in wrappers:
        settings = [(None, ""), (False, ""), (True, ""), (None, its_scaler)]
        for reentrant, scaled in dict.fromkeys(settings):
            way = ways.distributed(name, *texts, casts=casts, reentrant=reentrant, scaler=scaled)
            yield from _trials(subject.samples[0], way, device, "fp32")


def _has_compile() -> bool:
    return at_least("2.1")  # 2.0's cannot trace an autocast block, nor run on Python 3.11


@dataclass(frozen=True)
class Stage:
    mode: str
    plan: Callable[[Subject, str], Iterator[Trial]]
    batch: int  # subjects a fork: enough to pay for the fork, and for what it imports
    takes: Callable[[Subject], bool] = lambda subject: subject.origin != Origin.OPTIMIZER
    exists: Callable[[], bool] = lambda: True  # on this release
    needs: str = ""  # a program, on a CPU
    patience: int = 1  # times the usual time limit

    def lacks(self, device: str) -> bool:
        return bool(self.needs) and device == "cpu" and not shutil.which(self.needs)


# The longest batches first.
STAGES = (
    Stage("compile", inductor, 10, lambda s: s.name in BLOCKS, _has_compile, "g++", patience=5),
    Stage("compile", compiled, 120, exists=_has_compile),
    Stage("export", exported, 200),
    Stage(
        "distributed", distributed, 10, lambda s: s.name in _COMMON, torch.distributed.is_available
    ),
    Stage("func", func, 120, exists=lambda: hasattr(torch, "func")),
    Stage("checkpoint", checkpointed, 200),
    Stage("eager", eager, 60, lambda subject: True),
)
