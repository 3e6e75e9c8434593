"""`torch.compile` against eager, under the same autocast."""

import dataclasses
from collections.abc import Iterator

import torch

from ampsuite.compat import script_lines
from ampsuite.compat.api import at_least
from ampsuite.sweep.modes import choosing
from ampsuite.sweep.modes.choosing import FP32, MLP, halves, is_one_block, program_trial, trials
from ampsuite.sweep.observe import autocast_acts
from ampsuite.sweep.subjects import fusions, programs
from ampsuite.sweep.subjects.model import Breadth, Sample, Subject, SubjectKind
from ampsuite.sweep.trial import Earlier, SweepTrial, Transform

_RARE = (
    *(f"torch.{name}" for name in ("masked.", "fft.", "special.", "distributions.", "_")),
    *("torchvision.", "torchaudio."),
)
_AFTER_AUTOCAST = Earlier(
    "after a call under bf16 autocast", ("with region(torch.bfloat16): f(*inputs)",), False
)
_AFTER_OTHER_DEFAULT = Earlier(
    "after a call with another default dtype",
    (
        "other = {torch.float16, torch.bfloat16} - {torch.autocast(DEVICE).fast_dtype}",
        "with torch.autocast(DEVICE, *other, enabled=False): f(*inputs)",
    ),
    False,
)
_AFTER_OTHER_OBJECT = tuple(
    Earlier(
        f"after a call with {words}",
        (change.format("torch.float16"), "f(*inputs)", change.format("torch.bfloat16")),
        False,
    )
    for words, change in [
        ("another autocast object", "net.region = torch.autocast(DEVICE, {})"),
        ("another dtype in its autocast object", "net.region.fast_dtype = {}"),
    ]
)


def _transform(name: str, tried: str, reference: str = "net", *imports: str) -> Transform:
    return Transform(
        f"torch.compile {name}", "compile", tried, reference, imports=imports, compiles=True
    )


def _aot(function: str, options: str = "") -> str:
    return f'torch.compile({function}, backend="aot_eager"{options})'


DYNAMO = _transform("with eager", 'torch.compile(net, backend="eager")')
AOT_EAGER = _transform("with aot_eager", _aot("net"))
DYNAMIC = _transform("with dynamic shapes", _aot("net", ", dynamic=True"))
INFERENCE = _transform("under inference_mode", f"torch.inference_mode()({_aot('net')})")
# Afterwards, since inside a backend `torch.compile` does nothing.
RECAPTURED = dataclasses.replace(
    _transform(
        "of its own graph",
        "lambda *xs: (torch.compile(net, backend=keep)(*xs), torch.compile("
        'lambda: ran["graph"].forward(*ran["xs"]), backend="eager", fullgraph=True)())[1]',
    ),
    setup=(
        "ran = {}; keep = lambda graph, _: lambda *xs: "
        "ran.update(graph=graph, xs=xs) or graph.forward(*xs)",
    ),
)
COMPILED_AUTOGRAD = dataclasses.replace(
    _transform("of the backward pass", "net", "net", script_lines.IMPORT_COMPILED_AUTOGRAD),
    backward=(
        f"with {script_lines.COMPILED_AUTOGRAD}(lambda graph: {_aot('graph')}) "
        "if tried else region(None): loss.backward()",
    ),
)
_FIRST = "lambda *xs: tensors(net(*xs))[0]"
_GRAD = "torch.func.grad(lambda *xs: score(net(*xs)))"
# What dynamo traces as a graph of its own, inside the outer one.
COND = _transform(
    "of torch.cond",
    _aot(f"lambda *xs: torch.cond(xs[0].abs().sum() > 0, {_FIRST}, {_FIRST}, xs)"),
    _FIRST,
)
NESTED_REGION = dataclasses.replace(
    _transform("of nested_compile_region", _aot("lambda *xs: block(*xs)")),
    setup=("block = torch.compiler.nested_compile_region(lambda *xs: net(*xs))",),
)
OF_GRAD = _transform("of torch.func.grad", _aot(_GRAD), _GRAD)
INDUCTOR = _transform("with inductor", "torch.compile(net)")
FROZEN = _transform(
    "with inductor's freezing",
    f"{script_lines.FREEZING}(lambda *xs: torch.compile(net)(*xs))",
    "net",
    script_lines.IMPORT_INDUCTOR,
)
# A reset leaves only the caches on disk, as a new process finds them.
CACHED = dataclasses.replace(
    _transform("with inductor, after a run in the other 16-bit dtype", "torch.compile(net)"),
    setup=(
        "other = amp and ({torch.float16, torch.bfloat16} - {amp}).pop()",
        "with region(other), torch.no_grad(): tried and torch.compile(net)(*inputs)",
        "torch.compiler.reset()",
    ),
)
AHEAD_OF_TIME = _transform(
    "ahead of time, with AOTInductor",
    "lambda *xs: aoti_load_package(aoti_compile_and_package(torch.export.export(net, xs)))(*xs)",
    "net",
    script_lines.IMPORT_AOTI,
)

# Subjects with the transforms that they get, and whether in training. A graph costs seconds of C++.
INDUCTOR_SAMPLE = {
    MLP: [(INDUCTOR, True), (FROZEN, False)],
    choosing.ENCODER: [(INDUCTOR, False)],
    "torch.nn.Conv2d": [(INDUCTOR, True), (FROZEN, False)],
    "torch.nn.MultiheadAttention": [(FROZEN, False)],
    "torch.nn.Linear": [(CACHED, False), *[(AHEAD_OF_TIME, False)] * at_least("2.6")],
    fusions.FOLDED.name: [(FROZEN, False)],
    **{subject.name: [(INDUCTOR, True)] for subject in fusions.PRODUCTS},
}


def _subgraph_ways() -> list[Transform]:
    nested = at_least("2.1") and hasattr(torch.compiler, "nested_compile_region")
    return [COND] * at_least("2.4") + [NESTED_REGION] * nested


def _is_usual_in_training(subject: Subject) -> bool:
    """Compiling costs four exports, so it leaves out what has no gradient, and rare namespaces."""
    first = subject.samples[0]
    has_gradient = first.members or any(operand.role == "trained" for operand in first.operands)
    is_usual = has_gradient and not subject.name.startswith(_RARE)
    return subject.breadth == Breadth.TRACED or bool(is_usual)


def compiled(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first = subject.samples[0]
    if not choosing.worth_tracing(subject, device):
        return
    if subject.origin == SubjectKind.PROGRAM:
        yield from _program(first, device)
        return
    if not (autocast_acts(first, device) or _is_usual_in_training(subject)):
        return
    [usual] = choosing.representative_trials(first, device, [AOT_EAGER])
    yield usual
    is_attention_or_like = subject.name.startswith("torch.nn.functional") and first.floats > 2
    if is_attention_or_like and usual.dtypes == usual.fp32:
        yield from trials(first, AOT_EAGER, device, "first")
    if subject.name in choosing.COMMON:
        yield from trials(first, INFERENCE, device, training=False)
        yield choosing.with_own_block(first, AOT_EAGER, device)
    if subject.name == MLP:
        yield from trials(first, DYNAMIC, device, earlier=choosing.AFTER_FP32)
        yield from trials(first, AOT_EAGER, device, earlier=choosing.AFTER_NO_GRAD)
        yield from trials(first, AOT_EAGER, device, amp=halves(device)[-1], training=False)
        for transform in (COMPILED_AUTOGRAD, OF_GRAD, *_subgraph_ways()):
            yield from trials(first, transform, device)


def _program(sample: Sample, device: str) -> Iterator[SweepTrial]:
    yield program_trial(sample, AOT_EAGER, device)
    if programs.length(sample.program) == 2 or "error" in programs.features(sample.program):
        yield SweepTrial(sample, DYNAMO, device, None, (FP32,), earlier=_AFTER_AUTOCAST)
    if is_one_block(sample, "default", "caught"):  # compiled under one state, called under another
        for amp in (None, *(half for half in halves(device) if half != torch.bfloat16)):
            yield SweepTrial(sample, AOT_EAGER, device, amp, (FP32,), earlier=_AFTER_AUTOCAST)
        yield from trials(sample, AOT_EAGER, device, earlier=choosing.AFTER_FP32)
    if len(halves(device)) > 1 and is_one_block(sample, "default", "member"):
        is_member = sample.program[0].feature == "member"
        for earlier in _AFTER_OTHER_OBJECT if is_member else [_AFTER_OTHER_DEFAULT]:
            yield SweepTrial(sample, AOT_EAGER, device, None, (FP32,), earlier=earlier)
    if is_one_block(sample, "bf16", "disabled"):
        for transform in (RECAPTURED, *_subgraph_ways()):
            yield program_trial(sample, transform, device)
        yield program_trial(sample, INFERENCE, device, training=False)
    features = programs.features(sample.program)
    if features - {"bf16", "matmul"} in ({"custom_fwd"}, {"function"}):  # a backward in Python
        yield program_trial(sample, COMPILED_AUTOGRAD, device)


def inductor(subject: Subject, device: str) -> Iterator[SweepTrial]:
    for transform, training in INDUCTOR_SAMPLE[subject.name]:
        yield from trials(subject.samples[0], transform, device, training=training)
