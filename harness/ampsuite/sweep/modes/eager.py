"""Under autocast against fp32, and the situations that must not change what autocast gives."""

import dataclasses
from collections.abc import Iterator

import torch

from ampsuite.compat.api import at_least
from ampsuite.compat.script_lines import IMPORT_DISPATCH_MODE, IMPORT_FAKE_MODE
from ampsuite.sweep.modes import choosing
from ampsuite.sweep.modes.choosing import FP32, halves, trials
from ampsuite.sweep.observe import autocast_acts, footprint
from ampsuite.sweep.source import indented
from ampsuite.sweep.subjects.model import Breadth, Subject, SubjectKind
from ampsuite.sweep.trial import EAGER, SweepTrial, Transform

FAKE_CUDA = Transform(
    "fake CUDA tensors",
    "cuda-emulated",
    imports=(IMPORT_FAKE_MODE,),
    whole=(
        # torch.autocast would turn itself off on finding no GPU.
        "torch.set_autocast_enabled(bool(amp))",
        'torch.set_autocast_dtype("cuda", amp or torch.float16)',
        "try:",
        "    with FakeTensorMode(allow_non_fake_inputs=True):",
        '        out = net(*[torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in inputs])',
        "finally:",
        "    torch.set_autocast_enabled(False)",
        '    torch.set_autocast_dtype("cuda", torch.float16)',
        "return [torch.zeros(t.shape, dtype=t.dtype) for t in tensors(out)], []",
    ),
    against_fp32=True,
    controlled=False,
    emulated=True,
)
DOUBLE_BACKWARD = dataclasses.replace(
    EAGER,
    name="double backward",
    family="double-backward",
    backward=("score(torch.autograd.grad(loss * loss, inputs[0], create_graph=True)).backward()",),
    composes=("",),
)
INFERENCE = Transform(
    "inference_mode", "inference_mode", "torch.inference_mode()(net)", composes=("",)
)


def _without(cause: str, name: str, *call: str, imports: tuple[str, ...] = ()) -> Transform:
    """The reference does without one of eager's shortcuts, which should change nothing."""
    setup = ("def without(*xs):", *indented(call))
    return Transform(
        f"against {name}", reference="without", setup=setup, imports=imports, cause=cause
    )


def _switched_off(setter: str) -> tuple[str, ...]:
    return f"{setter}(False)", "try: return net(*xs)", f"finally: {setter}(True)"


UNCACHED = _without(
    "weight-cache", "a call without the cache", *_switched_off("torch.set_autocast_cache_enabled")
)
NO_FAST_PATH = _without(
    "fast-path", "the slow path", *_switched_off("torch.backends.mha.set_fastpath_enabled")
)
# Under any dispatch mode, as in every tracer, the ops inside a kernel no longer meet autocast.
INTERCEPTED = _without(
    "casts-inside-kernel",
    "a dispatch mode that does nothing",
    "class Idle(TorchDispatchMode):",
    "    def __torch_dispatch__(self, op, _, args, kwargs=None): return op(*args, **kwargs or {})",
    "with Idle(): return net(*xs)",
    imports=(IMPORT_DISPATCH_MODE,),
)

# torch's own ways to run a module on other threads, which have to inherit autocast's state.
_FORKED = Transform("jit.fork", "threads", "lambda *xs: torch.jit.wait(torch.jit.fork(net, *xs))")
_REPLICATED = Transform(
    "parallel_apply",
    "threads",
    "lambda *xs: torch.nn.parallel.parallel_apply([net] * 2, [xs] * 2)[1]",
)
_TIMED = Transform(
    "ThroughputBenchmark",
    "threads",
    "timed",
    setup=(
        "def timed(*xs):",
        "    seen, benchmark = [], torch.utils.ThroughputBenchmark(net)",
        "    net.register_forward_hook(lambda _, __, out: seen.append(out))",
        "    benchmark.add_input(*xs)",
        "    benchmark.benchmark(num_calling_threads=1, num_warmup_iters=1, num_iters=1)",
        "    return seen[-1]",
    ),
)


def _scaled_steps(constructor: str, unscale: bool, overflow: int) -> Transform:
    """Four steps, of which the scaler has to skip one. The reference leaves that one out."""
    return Transform(
        f"GradScaler{' with unscale_' * unscale}, step {overflow} overflows",
        "scaler",
        whole=(
            "weight = torch.zeros_like(inputs[0], requires_grad=True)",
            f"optimizer, scaler = optimizer_of([weight]), {constructor}enabled=tried)",
            # Fills memory that was never set with NaN, which would else differ from run to run.
            "torch.use_deterministic_algorithms(True, warn_only=True)",
            f"for step in [step for step in range(4) if tried or step != {overflow}]:",
            "    optimizer.zero_grad()",
            f'    factor = float("inf") if step == {overflow} else step + 1',
            "    scaler.scale(((weight - inputs[0]) ** 2).sum() * factor).backward()",
            *["    scaler.unscale_(optimizer)"] * unscale,
            "    scaler.step(optimizer)",
            "    scaler.update()",
            "return [weight], []",
        ),
        controlled=False,
    )


def eager(subject: Subject, device: str) -> Iterator[SweepTrial]:
    if subject.origin == SubjectKind.PROGRAM:
        for sample in subject.samples:
            yield from choosing.program_trials(sample, device, [EAGER, UNCACHED])
    elif subject.origin == SubjectKind.OPTIMIZER:
        yield from _optimizer(subject, device)
    else:
        yield from _in_each_dtype(subject, device)
        if subject.origin != SubjectKind.MODEL and subject.breadth != Breadth.EAGER:
            yield from _in_other_situations(subject, device)


def _in_each_dtype(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first, (default, *second) = subject.samples[0], halves(device)
    for sample in subject.samples:
        thorough = sample is first and subject.origin != SubjectKind.MODEL
        operands = "fp32 half first" + " rest other" * thorough
        of_models = subject.name.startswith("torch.nn.")
        yield from trials(sample, EAGER, device, operands + " each" * of_models)
        for amp in second:
            operands = (
                "fp32 half first other" if thorough else "first" if sample.members else "half"
            )
            yield from trials(sample, EAGER, device, operands, amp)
        if sample.members or sample is first:
            yield from trials(sample, EAGER, device, "fp32 first", default, training=False)
    can_fake = device == "cpu" and torch.version.cuda and at_least("2.4") and not first.members
    if can_fake and first.floats and autocast_acts(first, device, rules="cuda"):
        yield from trials(first, FAKE_CUDA, device, "fp32 first other", torch.float16)


def _in_other_situations(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first = subject.samples[0]
    if autocast_acts(first, device):
        yield from trials(first, INFERENCE, device, training=False)
        if subject.origin == SubjectKind.OP:
            yield from trials(first, INTERCEPTED, device)
    if autocast_acts(first, device) or footprint(first, device).weighted:
        yield from choosing.representative_trials(first, device, [DOUBLE_BACKWARD])
    if choosing.has_cast_weights(subject, device):
        for earlier in (
            choosing.AFTER_NO_GRAD,
            choosing.AFTER_PASS,
            choosing.AFTER_FP32,
            choosing.AFTER_FROZEN,
        ):
            yield from trials(first, EAGER, device, earlier=earlier)
        if hasattr(torch.backends, "mha"):
            yield from trials(first, NO_FAST_PATH, device, training=False)
    if subject.name == choosing.MLP:
        forked, replicated = hasattr(torch.jit, "fork"), device == "cuda"
        for transform in [_TIMED, *[_FORKED] * forked, *[_REPLICATED] * replicated]:
            for amp in halves(device):
                yield from trials(first, transform, device, amp=amp, training=False)


def _optimizer(subject: Subject, device: str) -> Iterator[SweepTrial]:
    scaler = choosing.scaler_call(device)
    for sample in subject.samples:
        # fp16 weights are left out: most optimizers' epsilon is zero there, by design.
        yield SweepTrial(sample, EAGER, device, None, (torch.bfloat16,))
        for unscale, overflow in [(False, 0), (True, 2)] * bool(scaler):
            yield SweepTrial(
                sample, _scaled_steps(scaler, unscale, overflow), device, None, (FP32,)
            )
