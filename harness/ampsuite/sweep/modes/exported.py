"""Each way to export or trace, against eager under the same autocast."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from ampsuite.compat.api import at_least
from ampsuite.sweep.modes import choosing
from ampsuite.sweep.modes.choosing import program_trial, trials
from ampsuite.sweep.observe import autocast_acts
from ampsuite.sweep.subjects import fusions, programs
from ampsuite.sweep.subjects.model import Sample, Subject, SubjectKind
from ampsuite.sweep.trial import SweepTrial, Transform

_EXPORTED = "torch.export.export(net, xs, strict=False)"
_MAKE_FX = "from torch.fx.experimental.proxy_tensor import make_fx"
_RELOADED = (
    "def reloaded(package, program):",
    "    package.save(program, file := io.BytesIO())",
    "    return package.load(io.BytesIO(file.getvalue()))",
)


def _transform(
    name: str, family: str, made: str, *imports: str, has_casts: bool = False
) -> Transform:
    """Made under autocast. A graph that then `has_casts` of its own is called with it off."""
    call = f"torch.autocast(DEVICE, enabled=False)({made})" if has_casts else made
    reloads = "reloaded(" in made
    return Transform(
        name,
        family,
        f"lambda *xs: {call}(*xs)",
        setup=_RELOADED * reloads,
        imports=imports + ("import io",) * reloads,
        workarounds=(("casts-not-recorded", f"lambda *xs: {made}(*xs)"),) * has_casts,
        compiles=family == "export",
    )


EXPORT = _transform("torch.export", "export", f"{_EXPORTED}.module()")
STRICT = _transform(
    "strict torch.export", "export", "torch.export.export(net, xs, strict=True).module()"
)
DECOMPOSED = _transform(
    "torch.export with run_decompositions",
    "export",
    f"{_EXPORTED}.run_decompositions().module()",
    has_casts=True,
)
EXPORTED_BEFORE = Transform(
    "torch.export outside autocast",
    "export",
    "torch.export.export(net, tuple(inputs), strict=False).module()",
    compiles=True,
)
# What is done to an exported program afterwards.
AFTERWARDS = (
    DECOMPOSED,
    _transform(
        "torch.export with save and load", "export", f"reloaded(torch.export, {_EXPORTED}).module()"
    ),
    _transform("torch.export with unflatten", "export", f"torch.export.unflatten({_EXPORTED})"),
    _transform(
        "torch.export of an exported program",
        "export",
        f"torch.export.export({_EXPORTED}.module(), xs, strict=False).module()",
    ),
    _transform(
        "torch.compile of an exported program",
        "export",
        f'torch.compile({_EXPORTED}.module(), backend="eager", fullgraph=True)',
    ),
)
MAKE_FX = _transform("make_fx", "make_fx", "make_fx(net)(*xs)", _MAKE_FX, has_casts=True)
SYMBOLIC_TRACE = _transform("fx.symbolic_trace", "fx", "torch.fx.symbolic_trace(net)")
JIT_TRACE = _transform("jit.trace", "jit.trace", "torch.jit.trace(net, xs)", has_casts=True)
# The check traces a second time, and so meets the casts that the first has cached.
_TRACED_ONCE = "torch.jit.trace(net, xs, check_trace=False)"
JIT_FREEZE = _transform(
    "jit.freeze", "jit.trace", f"torch.jit.freeze({_TRACED_ONCE})", has_casts=True
)
JIT_RELOADED = _transform(
    "jit.trace with save and load",
    "jit.trace",
    f"reloaded(torch.jit, {_TRACED_ONCE})",
    has_casts=True,
)
# TorchScript optimizes a graph only after it has run twice. Without the cache, as torch advises.
JIT_OPTIMIZED = tuple(
    dataclasses.replace(
        _transform(
            f"jit.{step}, on its third call",
            "jit.trace",
            f"third_call(torch.jit.{step}({_TRACED_ONCE}))",
            has_casts=True,
        ),
        setup=("def third_call(f): return lambda *xs: [f(*xs) for _ in range(3)][-1]",),
        region="torch.autocast(DEVICE, amp, bool(amp), cache_enabled=False)",
    )
    for step in ("freeze", "optimize_for_inference")
)
JIT_SCRIPT = _transform("jit.script", "jit.script", "torch.jit.script(net)")


def _present(*transforms: Transform) -> list[Transform]:
    has = {"export": at_least("2.2"), "jit": hasattr(torch.jit, "trace")}
    return [
        transform for transform in transforms if has.get(transform.family.partition(".")[0], True)
    ]


def exported(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first = subject.samples[0]
    if subject == fusions.FOLDED:
        for sample, transform in itertools.product(
            (first, fusions.FOLDED_LINEAR), _present(*JIT_OPTIMIZED)
        ):
            yield from trials(sample, transform, device, training=False)
    if not choosing.worth_tracing(subject, device):
        return
    if subject.origin == SubjectKind.PROGRAM:
        yield from (
            program_trial(first, transform, device) for transform in _present(*_of_program(first))
        )
        return
    transforms = [JIT_TRACE, EXPORT, *[MAKE_FX] * autocast_acts(first, device)]
    yield from choosing.representative_trials(first, device, _present(*transforms))
    if subject.name in choosing.COMMON:
        transforms = [SYMBOLIC_TRACE, STRICT, EXPORTED_BEFORE]
        transforms += [DECOMPOSED] * (subject.name != choosing.RECURRENT)
        for transform in _present(*transforms, JIT_TRACE, JIT_SCRIPT, JIT_FREEZE, JIT_RELOADED):
            yield from trials(first, transform, device, training=False)
        more = [STRICT, *AFTERWARDS] * (subject.name == choosing.MLP)
        for transform in _present(EXPORT, JIT_SCRIPT, *more):
            yield choosing.with_own_block(first, transform, device, training=False)
    if subject in fusions.PRODUCTS:  # TorchScript takes no generated program
        for transform, enabled in itertools.product(_present(JIT_SCRIPT), (True, False)):
            yield choosing.with_own_block(first, transform, device, training=False, enabled=enabled)


def _of_program(sample: Sample) -> list[Transform]:
    # These two record the casts that ran, however they came about. A custom function is not
    # traced into: the graph calls it again, under whatever state there is then.
    transforms = [MAKE_FX, *[JIT_TRACE] * (not sample.prologue)]
    # The others record `with` blocks, and promise nothing for state that is set by hand.
    if not programs.features(sample.program) & programs.BY_HAND:
        transforms += [EXPORT, *[STRICT] * (len(sample.program) == 1)]
    if choosing.is_one_block(sample, "bf16", "disabled"):
        transforms += AFTERWARDS
    return transforms
