"""Each way to run a subject, with its twin, as source text."""

import dataclasses

from ampsuite.compat.script_lines import IMPORT_FAKE_MODE
from ampsuite.sweep.trial import Earlier, Way

AFTER_NO_GRAD = Earlier("after a no_grad pass", ("with torch.no_grad(): f(*inputs)",), True)
AFTER_PASS = Earlier("after an earlier pass", ("f(*inputs)",), True)
AFTER_FP32 = Earlier("after a call without autocast", ("f(*inputs)",), False)
AFTER_AUTOCAST = Earlier(
    "after a call under bf16 autocast", ("with region(torch.bfloat16): f(*inputs)",), False
)

# eager

EAGER = Way("", against_fp32=True, controlled=False)
FAKE_CUDA = Way(
    "fake CUDA tensors",
    "cuda-emulated",
    imports=(IMPORT_FAKE_MODE,),
    whole=(
        # torch.autocast would turn itself off on finding no card.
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


def scaler(constructor: str, unscale: bool, overflow: int) -> Way:
    """Four steps, of which the scaler has to skip one. The twin leaves that one out."""
    return Way(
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


# compile


def _compiled(backend: str, options: str = "") -> Way:
    call = f'torch.compile(net, backend="{backend}"{options})'
    return Way(f"torch.compile with {backend}{options}", "compile", call)


DYNAMO = _compiled("eager")
AOT_EAGER = _compiled("aot_eager")
DYNAMIC = _compiled("aot_eager", ", dynamic=True")
INDUCTOR = _compiled("inductor")

# export


def _exported(name: str, family: str, made: str, *imports: str) -> Way:
    """Made and called in the same autocast region."""
    return Way(name, family, f"lambda *xs: {made}(*xs)", imports=imports)


EXPORT = _exported("torch.export", "export", "torch.export.export(net, xs, strict=False).module()")
STRICT_EXPORT = _exported(
    "strict torch.export", "export", "torch.export.export(net, xs, strict=True).module()"
)
DECOMPOSED = _exported(
    "torch.export with run_decompositions",
    "export",
    "torch.export.export(net, xs, strict=False).run_decompositions().module()",
)
EXPORTED_BEFORE = Way(
    "torch.export outside autocast",
    "export",
    "torch.export.export(net, tuple(inputs), strict=False).module()",
)
RELOADED = Way(
    "torch.export with save and load",
    "export",
    "lambda *xs: reloaded(torch.export.export(net, xs, strict=False)).module()(*xs)",
    setup=(
        "def reloaded(program):",
        "    torch.export.save(program, file := io.BytesIO())",
        "    return torch.export.load(io.BytesIO(file.getvalue()))",
    ),
    imports=("import io",),
)
MAKE_FX = _exported(
    "make_fx",
    "make_fx",
    "make_fx(net)(*xs)",
    "from torch.fx.experimental.proxy_tensor import make_fx",
)
SYMBOLIC_TRACE = _exported("fx.symbolic_trace", "fx", "torch.fx.symbolic_trace(net)")
JIT_TRACE = _exported("jit.trace", "jit.trace", "torch.jit.trace(net, xs)")
JIT_SCRIPT = _exported("jit.script", "jit.script", "torch.jit.script(net)")
JIT_FREEZE = dataclasses.replace(
    _exported("jit.freeze", "jit.freeze", "torch.jit.freeze(torch.jit.trace(net, xs))"),
    composes=("jit.trace",),
)

# func

_TWICE = "x.expand(2, *x.shape)"
_OUTPUT = "def output(x): return tensors(net(x, *inputs[1:]))[0]"
_LOSS = "def loss_of(x): return score(net(x, *inputs[1:]))"
_GRADIENT = "torch.autograd.grad(loss_of(x), x)[0]"


def _derivative(name: str, setup: str, tried: str, twin: str, *composes: str) -> Way:
    tried, twin = f"lambda x, *_: {tried}.detach()", f"lambda x, *_: {twin}"
    return Way(name, name, tried, twin, (setup,), composes=composes)


VMAP = Way(
    "vmap",
    "vmap",
    f"lambda x, *rest: [t[0] for t in torch.vmap(lambda x: tensors(net(x, *rest)))({_TWICE})]",
)
VMAP_ALL = Way(
    "vmap over every operand",
    "vmap",
    f"lambda *xs: [t[0] for t in tensors(torch.vmap(net)(*[{_TWICE} for x in xs]))]",
)
GRAD = _derivative("grad", _LOSS, "torch.func.grad(loss_of)(x)", _GRADIENT)
JVP = _derivative(
    "jvp",
    _OUTPUT,
    "torch.func.jvp(output, (x,), (x.detach(),))[1]",
    "torch.autograd.functional.jvp(output, x, x.detach())[1]",
)
COMPOSED = (
    _derivative(
        "vmap-of-grad",
        _LOSS,
        f"torch.vmap(torch.func.grad(loss_of))({_TWICE})[0]",
        _GRADIENT,
        *("vmap", "grad"),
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
        "torch.autograd.functional.vhp(loss_of, x, x.detach())[1]",
        *("jvp", "grad"),
    ),
)
WEIGHTS_GRAD = Way(
    "grad of functional_call",
    "grad",
    "lambda *xs: [t.detach() for t in torch.func.grad(lambda weights: score("
    "torch.func.functional_call(net, weights, xs)))(dict(net.named_parameters())).values()]",
    "lambda *xs: torch.autograd.grad(score(net(*xs)), list(net.parameters()))",
)
FUNCTIONALIZE = Way("functionalize", "functionalize", "torch.func.functionalize(net)")

# checkpoint

_CHECKPOINT = "import torch.utils.checkpoint as cp"


def _checkpointed(name: str, options: str) -> Way:
    call = f"lambda *xs: cp.checkpoint(net, *xs, {options})"
    return Way(f"{name} checkpoint", name, call, imports=(_CHECKPOINT,))


REENTRANT = _checkpointed("reentrant", "use_reentrant=True")
NON_REENTRANT = _checkpointed("non-reentrant", "use_reentrant=False")
SELECTIVE = dataclasses.replace(
    _checkpointed(
        "selective",
        "use_reentrant=False, context_fn=lambda: cp.create_selective_checkpoint_contexts("
        "[torch.ops.aten.mm.default, torch.ops.aten.addmm.default])",
    ),
    composes=("non-reentrant",),
)
SEQUENTIAL = Way(
    "checkpoint_sequential",
    "non-reentrant",
    "lambda *xs: cp.checkpoint_sequential("
    "[lambda x: net(x, *xs[1:]), tensors], 2, xs[0], use_reentrant=False)",
    imports=(_CHECKPOINT,),
)
COMPILED_CHECKPOINT = Way(
    "compiled checkpoint",
    "compiled",
    f'torch.compile({NON_REENTRANT.tried}, backend="aot_eager")',
    'torch.compile(net, backend="aot_eager")',
    imports=(_CHECKPOINT,),
    composes=("non-reentrant",),
)

# distributed: one rank, so the twin is the same arithmetic without the wrapper

_GROUP = (
    "if not dist.is_initialized(): dist.init_process_group("
    'dict(cpu="gloo", cuda="nccl")[DEVICE], store=dist.HashStore(), rank=0, world_size=1)'
)
_WHOLE_GRADIENTS = (
    '[g if g is None else getattr(g, "full_tensor", g.clone)().float().flatten() '
    "for g in [t.grad for t in (*inputs, *net.parameters())]]"
)


def distributed(
    name: str, imports: str, wrap: str, *, casts: bool, reentrant: bool | None, scaler: str
) -> Way:
    """`wrap` is a function of a module. It is given the subject, and then a root around it.

    With a policy that `casts`, the twin is the subject with 16-bit weights and operands.
    """
    inner = "self.net(*xs)"
    if reentrant is not None:
        inner = f"cp.checkpoint(self.net, *xs, use_reentrant={reentrant})"
    floats = "[x.{} if x.is_floating_point() else x for x in xs]"
    root = (
        "class Root(torch.nn.Sequential):",
        f"    def forward(self, *xs): xs = {floats.format('float()')}; return {inner}",
        "root, low = Root(), amp or torch.float32",
        f"wrap = {wrap}",
        "root.net = wrap(net) if tried else net" if casts else "root.net = net",
    )
    weights = "{name: weight.to(low) for name, weight in net.named_parameters()}"
    cast = f"torch.func.functional_call(net, {weights}, tuple({floats.format('to(low)')}))"
    twin = f"lambda *xs: {cast}" if casts else "net"
    backward = Way.backward
    if scaler:
        backward = (
            f"scaler = {scaler}init_scale=64.0, enabled=tried and bool(amp))",
            "scaler.scale(loss).backward()",
            "scaler.unscale_(torch.optim.SGD(net.parameters(), lr=1))",
            "for t in inputs: t.grad = t.grad if t.grad is None else t.grad / scaler.get_scale()",
        )
    features = [name, *["a 16-bit policy"] * casts, *["its scaler"] * bool(scaler)]
    if reentrant is not None:
        features.append("a reentrant checkpoint" if reentrant else "a checkpoint")
    return Way(
        " with ".join(features),
        name,
        "wrap(root)",
        twin,
        (_GROUP, *root),
        (f"import torch.distributed as dist, torch.utils.checkpoint as cp; {imports}",),
        backward,
        _WHOLE_GRADIENTS,
    )


DDP = "from torch.nn.parallel import DistributedDataParallel", "DistributedDataParallel"
_FSDP = "lambda m: fsdp.FullyShardedDataParallel(m, use_orig_params=True, device_id={}{})"
_FSDP2 = "lambda m: fsdp.fully_shard(m, mesh=init_device_mesh(DEVICE, (1,)){})"


def fsdp(device: str, casts: bool) -> tuple[str, str]:
    policy = ", mixed_precision=fsdp.MixedPrecision(low, cast_forward_inputs=True)" * casts
    card = 'torch.device("cpu")' if device == "cpu" else "0"
    imports = (
        "from torch.distributed import fsdp; import torch.distributed.fsdp.sharded_grad_scaler"
    )
    return imports, _FSDP.format(card, policy)


def fsdp2(casts: bool) -> tuple[str, str]:
    imports = "from torch.distributed import fsdp"
    imports += "; from torch.distributed.device_mesh import init_device_mesh"
    return imports, _FSDP2.format(", mp_policy=fsdp.MixedPrecisionPolicy(low)" * casts)
