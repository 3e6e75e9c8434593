"""What calls a user's function, at once or later, and owes it autocast's state."""

from ampsuite.sweep.subjects.model import PRODUCT_DTYPE, Sample, Subject, as_is, eager_only, op

_OFF = "with torch.autocast(DEVICE, enabled=False): "


def _propagates(name: str, *lines: str, imports: str = "") -> Subject:
    """The lines call `self.layer`, whose hook notes the state that it meets."""
    members = (
        "net.layer = torch.nn.Linear(2, 2)",
        "net.layer.register_forward_pre_hook(lambda *_: seen.add(product_dtype()))",
    )
    body = (
        "seen.clear()",
        *lines,
        'assert seen == {product_dtype()}, f"its dtype is {seen}, not {product_dtype()}"',
        "return self.layer(a)",
    )
    prologue = (*filter(None, [imports]), PRODUCT_DTYPE, "seen = set()")
    return op(name, Sample(body, (as_is("torch.randn(2, 2)"),), members, prologue))


def _recomputed(reentrant: bool) -> Subject:
    return _propagates(
        f"utils.checkpoint.checkpoint({'' if reentrant else 'non-'}reentrant)",
        "with torch.enable_grad(): out = checkpoint(self.layer, a.clone().requires_grad_(), "
        f"use_reentrant={reentrant}).sum()",
        f"{_OFF}out.backward()",
        "self.zero_grad()",
        imports="from torch.utils.checkpoint import checkpoint",
    )


SUBJECTS = eager_only(
    _recomputed(True),
    _recomputed(False),
    _propagates("nn.DataParallel", "torch.nn.DataParallel(self.layer)(a)"),
    _propagates("func.functional_call", "torch.func.functional_call(self.layer, {}, a)"),
    _propagates(
        "autograd.functional.jacobian",
        "torch.autograd.functional.jacobian(self.layer, a, vectorize=True)",
    ),
    _propagates(
        "optim.LBFGS(closure)",
        "optimizer = torch.optim.LBFGS([a.clone().requires_grad_()])",
        "optimizer.step(lambda: self.layer(a).sum().detach())",
    ),
    _propagates(
        "optim.swa_utils.AveragedModel", "torch.optim.swa_utils.AveragedModel(self.layer)(a)"
    ),
    _propagates("device", "with torch.device(DEVICE): self.layer(a)"),
    _propagates("random.fork_rng", "with torch.random.fork_rng(): self.layer(a)"),
    _propagates(
        "autograd.forward_ad.dual_level",
        "with forward_ad.dual_level(): self.layer(forward_ad.make_dual(a, a))",
        imports="from torch.autograd import forward_ad",
    ),
    _propagates(
        "utils.flop_counter.FlopCounterMode",
        "with FlopCounterMode(display=False): self.layer(a)",
        imports="from torch.utils.flop_counter import FlopCounterMode",
    ),
)
