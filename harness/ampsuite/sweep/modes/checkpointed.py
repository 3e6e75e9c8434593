"""Each way to recompute or move what backward needs, against keeping it."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from ampsuite.compat.api import at_least
from ampsuite.compat.script_lines import IMPORT_CHECKPOINT_WRAPPER
from ampsuite.sweep.modes import choosing
from ampsuite.sweep.modes.choosing import AFTER_NO_GRAD, AFTER_PASS, trials
from ampsuite.sweep.observe import autocast_acts
from ampsuite.sweep.subjects.model import Subject, SubjectKind
from ampsuite.sweep.trial import SweepTrial, Transform


def _transform(name: str, family: str, tried: str, *composes: str) -> Transform:
    imports = ("import functools, torch.utils.checkpoint as cp",)
    return Transform(name, family, tried, imports=imports, composes=composes)


def _checkpoint(options: str = "use_reentrant=False", function: str = "net") -> str:
    return f"lambda *xs: cp.checkpoint({function}, *xs, {options})"


def _selective(name: str, policy: str) -> Transform:
    contexts = f"functools.partial(cp.create_selective_checkpoint_contexts, {policy})"
    tried = _checkpoint(f"use_reentrant=False, context_fn={contexts}")
    return _transform(name, "selective", tried, "non-reentrant")


def _compiled(transform: Transform) -> Transform:
    tried, reference = (
        f'torch.compile({each}, backend="aot_eager")' for each in (transform.tried, "net")
    )
    compiled = _transform(f"compiled {transform.name}", "compiled", tried, "non-reentrant")
    return dataclasses.replace(compiled, reference=reference, compiles=True)


REENTRANT = _transform("reentrant checkpoint", "reentrant", _checkpoint("use_reentrant=True"))
NON_REENTRANT = _transform("non-reentrant checkpoint", "non-reentrant", _checkpoint())
SELECTIVE = _selective(
    "selective checkpoint", "[torch.ops.aten.mm.default, torch.ops.aten.addmm.default]"
)
SAVING_ALL = _selective(
    "selective checkpoint that saves every op", "lambda *_, **__: cp.CheckpointPolicy.MUST_SAVE"
)
FURTHER = (
    _transform(
        "checkpoint_sequential",
        "non-reentrant",
        "lambda *xs: cp.checkpoint_sequential("
        "[lambda x: net(x, *xs[1:]), tensors], 2, xs[0], use_reentrant=False)",
    ),
    _transform("nested checkpoints", "non-reentrant", _checkpoint(function=_checkpoint())),
    dataclasses.replace(
        NON_REENTRANT,
        name="non-reentrant checkpoint, with backward twice",
        backward=("loss.backward(retain_graph=True)", "loss.backward()"),
    ),
    Transform(
        "save_on_cpu",
        "saved-tensors",
        "offloaded",
        setup=(
            "def offloaded(*xs):",
            "    with torch.autograd.graph.save_on_cpu(): return net(*xs)",
        ),
    ),
)
WRAPPER = Transform(
    "checkpoint_wrapper",
    "non-reentrant",
    "checkpoint_wrapper(net)",
    imports=(IMPORT_CHECKPOINT_WRAPPER,),
)


def checkpointed(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first = subject.samples[0]
    plain, selective = [REENTRANT, NON_REENTRANT], [SELECTIVE] * at_least("2.4")
    compiled = [
        _compiled(transform) for transform in (NON_REENTRANT, *selective) if choosing.has_compile()
    ]
    if subject.origin == SubjectKind.PROGRAM:
        yield from choosing.program_trials(first, device, plain, [None, AFTER_NO_GRAD])
        yield from choosing.program_trials(first, device, selective)
        if choosing.is_one_block(first, "bf16", "disabled"):
            yield from (choosing.program_trial(first, transform, device) for transform in compiled)
        return
    yield from choosing.representative_trials(
        first, device, plain + selective * autocast_acts(first, device)
    )
    if subject.origin == SubjectKind.LAYER and choosing.has_cast_weights(subject, device):
        yield from choosing.representative_trials(first, device, FURTHER)
        for transform in plain + selective:
            yield from trials(first, transform, device, "half", choosing.halves(device)[-1])
        for transform, earlier in itertools.product(plain + selective, [AFTER_PASS, AFTER_NO_GRAD]):
            yield from trials(first, transform, device, earlier=earlier)
    if subject.name in choosing.COMMON:
        for transform in [SAVING_ALL] * bool(selective) + [
            WRAPPER
        ] * torch.distributed.is_available():
            yield from trials(first, transform, device, earlier=AFTER_PASS)
        for transform in plain:  # where users often leave it
            yield from (
                dataclasses.replace(trial, backward_inside=True)
                for trial in trials(first, transform, device)
            )
    if subject.name == choosing.MLP:
        yield from choosing.representative_trials(first, device, compiled)
