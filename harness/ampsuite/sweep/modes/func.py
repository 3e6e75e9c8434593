"""`torch.func` and autograd's other derivatives, against the plain call and plain autograd."""

from collections.abc import Iterator

from ampsuite.sweep.modes import choosing
from ampsuite.sweep.modes.choosing import trials
from ampsuite.sweep.observe import autocast_acts, footprint
from ampsuite.sweep.subjects.model import Subject, SubjectKind
from ampsuite.sweep.trial import SweepTrial, Transform

_TWICE = "x.expand(2, *x.shape)"
_OUTPUT = "def output(x): return tensors(net(x, *inputs[1:]))[0]"
_LOSS = "def loss_of(x): return score(net(x, *inputs[1:]))"
_GRADIENT = "torch.autograd.grad(loss_of(x), x)[0]"
_TANGENT = "torch.autograd.functional.jvp(output, x, x.detach())[1]"
_FUNC_TANGENT = "torch.func.jvp(output, (x,), (x.detach(),))[1]"
_HESSIAN_PRODUCT = "torch.autograd.functional.vhp(loss_of, x, x.detach())[1]"


def _derivative(name: str, setup: str, tried: str, reference: str, *composes: str) -> Transform:
    """With respect to the first operand."""
    tried, reference = f"lambda x, *_: {tried}.detach()", f"lambda x, *_: {reference}.detach()"
    return Transform(name, name, tried, reference, tuple(setup.splitlines()), composes=composes)


def _of_weights(name: str, family: str, tried: str, reference: str, *composes: str) -> Transform:
    setup = (
        "weights = {name: weight.detach() for name, weight in net.named_parameters()}",
        "def output(w): return tensors(torch.func.functional_call(net, w, tuple(inputs)))[0]",
    )
    tried, reference = (
        f"lambda *_: [t.detach() for t in tensors({each})]" for each in (tried, reference)
    )
    return Transform(
        f"{name} of functional_call", family, tried, reference, setup, composes=composes
    )


def _batched_backward(name: str, family: str, batched: str) -> Transform:
    """Of a graph that was built under autocast, after the region has ended."""
    backward = (
        "leaves = [t for t in (*inputs, *net.parameters()) if t.requires_grad]",
        "def pull(v, **how): return torch.autograd.grad(loss, leaves, v, **how)",
        "ones = torch.ones(2, dtype=loss.dtype, device=loss.device)",
        f"grads = [g[0] for g in {batched}] if tried else list(pull(ones[0]))",
    )
    return Transform(name, family, backward=backward, gradients="grads")


VMAP = Transform(
    "vmap",
    "vmap",
    f"lambda x, *rest: [t[0] for t in torch.vmap(lambda x: tensors(net(x, *rest)))({_TWICE})]",
)
VMAP_ALL = Transform(
    "vmap over every operand",
    "vmap",
    f"lambda *xs: [t[0] for t in tensors(torch.vmap(net)(*[{_TWICE} for x in xs]))]",
)
GRAD = _derivative("grad", _LOSS, "torch.func.grad(loss_of)(x)", _GRADIENT)
JVP = _derivative("jvp", _OUTPUT, _FUNC_TANGENT, _TANGENT)
VMAPPED_BACKWARD = _batched_backward(
    "vmap of autograd.grad", "batched-backward", "torch.vmap(pull)(ones)"
)
# Its reference is `jvp`, so that only what it adds to that can differ.
LINEARIZE = _derivative(
    "linearize", _OUTPUT, "torch.func.linearize(output, x.detach())[1](x.detach())", _FUNC_TANGENT
)
_ONE = "torch.ones((), device=DEVICE)"
FURTHER = (
    Transform("functionalize", "functionalize", "torch.func.functionalize(net)"),
    _batched_backward("is_grads_batched", "batched-backward", "pull(ones, is_grads_batched=True)"),
    _derivative(
        "forward_ad",
        f"{_OUTPUT}\nad = torch.autograd.forward_ad\ndef tangent(x):\n    with ad.dual_level(): "
        "return ad.unpack_dual(output(ad.make_dual(x, x.detach()))).tangent",
        "tangent(x)",
        _TANGENT,
        "jvp",
    ),
    _derivative(
        "jacrev", _LOSS, "torch.func.jacrev(loss_of)(x)", _GRADIENT, "grad", "batched-backward"
    ),
    _derivative(
        "jacfwd",
        _OUTPUT,
        f"torch.func.jacfwd(lambda t: output(x * t))({_ONE})",
        _FUNC_TANGENT,
        *("vmap", "jvp"),
    ),
    _derivative(
        "vmap-of-grad",
        _LOSS,
        f"torch.vmap(torch.func.grad(loss_of))({_TWICE})[0]",
        _GRADIENT,
        *("vmap", "grad", "batched-backward"),
    ),
    _derivative(
        "grad-of-vmap",
        _LOSS,
        f"torch.func.grad(lambda x: torch.vmap(loss_of)({_TWICE})[0])(x)",
        _GRADIENT,
        *("vmap", "grad"),
    ),
    _derivative(
        "jvp-of-grad",
        _LOSS,
        "torch.func.jvp(torch.func.grad(loss_of), (x,), (x.detach(),))[1]",
        _HESSIAN_PRODUCT,
        *("jvp", "grad"),
    ),
    _derivative(
        "vjp-of-grad",
        _LOSS,
        "torch.func.vjp(torch.func.grad(loss_of), x)[1](x.detach())[0]",
        _HESSIAN_PRODUCT,
        "grad",
    ),
    _derivative(
        "hessian",
        _LOSS,
        f"torch.func.hessian(lambda t: loss_of(x * t))({_ONE})",
        f"torch.autograd.functional.hessian(lambda t: loss_of(x * t), {_ONE})",
        *("vmap", "jvp", "jvp-of-grad", "jacrev", "batched-backward"),
    ),
)
_WEIGHTS_TANGENT = "torch.func.jvp(output, (weights,), (weights,))[1]"
OF_WEIGHTS = (
    _of_weights(
        "grad",
        "grad",
        "torch.func.grad(lambda w: score(output(w)))(weights)",
        "torch.autograd.grad(score(tensors(net(*inputs))[0]), list(net.parameters()))",
    ),
    _of_weights(
        "jvp",
        "jvp",
        _WEIGHTS_TANGENT,
        "torch.autograd.functional.jvp(lambda *ws: output(dict(zip(weights, ws))), "
        "*[tuple(weights.values())] * 2)[1]",
    ),
    _of_weights(
        "vmap",
        "vmap",
        f"torch.vmap(output)({{name: {_TWICE} for name, x in weights.items()}})[0]",
        "output(weights)",
    ),
)
LINEARIZE_WEIGHTS = _of_weights(
    "linearize", "linearize", "torch.func.linearize(output, weights)[1](weights)", _WEIGHTS_TANGENT
)


def func(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first = subject.samples[0]
    # torch.func takes no custom function without rules of its own, and no lazy layer.
    if (first.program and first.prologue) or ".Lazy" in subject.name:
        return
    if subject.origin == SubjectKind.PROGRAM:
        yield from choosing.program_trials(first, device, [VMAP, GRAD, JVP])
        return
    transforms = [VMAP, *[VMAP_ALL] * (len(first.operands) > 1), GRAD, JVP]
    transforms += [VMAPPED_BACKWARD] * (subject.origin != SubjectKind.MODEL)
    acts, weighted = autocast_acts(first, device), footprint(first, device).weighted
    if not acts:
        yield from choosing.representative_trials(first, device, transforms)
    for transform in transforms * acts:
        for sample in subject.samples[: 3 if transform is VMAP else 1]:
            yield from trials(sample, transform, device, "fp32 first")
    if subject.origin != SubjectKind.MODEL and (acts or weighted):
        yield from choosing.representative_trials(first, device, FURTHER + OF_WEIGHTS * weighted)
    if subject.name in choosing.COMMON and subject.name != choosing.RECURRENT:
        for transform in (LINEARIZE, LINEARIZE_WEIGHTS):
            yield from trials(first, transform, device, "fp32 first", choosing.halves(device)[-1])
