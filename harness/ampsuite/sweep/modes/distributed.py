"""DDP, FSDP and FSDP2, with their policies and in a training loop's situations.

Every rank has the same operands, so the reference is the same arithmetic without the wrapper.
"""

import dataclasses
import importlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ampsuite.compat.api import at_least
from ampsuite.sweep.modes import choosing
from ampsuite.sweep.modes.choosing import trials
from ampsuite.sweep.subjects.model import Sample, Subject, layer, x
from ampsuite.sweep.trial import Earlier, SweepTrial, Transform

_BACKEND = 'dict(cpu="gloo", cuda="nccl")[DEVICE]'
_ONE_RANK = (
    f"if not dist.is_initialized(): dist.init_process_group({_BACKEND}, "
    "store=dist.HashStore(), rank=0, world_size=1)"
)
# Each rank is a fork, and so is the reference: torch caches what it knows of a group for longer
# than the group lives, and may refuse a backward pass in a fork of a process that has run one.
# Both are waited for: a pool can hang if it is closed while one sends its result.
_TWO_RANKS = (
    "def rank(number, folder, tried, *args, one_rank=run):",
    '    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)',  # loopback
    '    dist.init_process_group("gloo", f"file://{folder}/store", '
    "world_size=1 + tried, rank=number)",
    "    try: return pickle.dumps(one_rank(tried, *args))",
    "    except Exception as error: return pickle.dumps(error)",
    "def run(tried, *args):",
    '    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(2) '
    "as pool: result = pickle.loads("
    "pool.starmap(rank, [(n, folder, tried, *args) for n in range(1 + tried)])[0])",
    "    if isinstance(result, Exception): raise result",
    "    return result",
)
_WHOLE = 't if t is None else getattr(t, "full_tensor", t.clone)().flatten()'
_GRADIENTS = f"[{_WHOLE} for t in [t.grad for t in (*inputs, *net.parameters())]]"
_PASS = "with region(amp): loss = score(f(*inputs))"
_BACKWARD = "loss.backward()"
_FIRST_WEIGHT = "next(net.parameters())"
_THREE_BUCKETS = layer(
    "torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(3)])", x(2, 512)
)


@dataclass(frozen=True)
class Wrapper:
    family: str
    options: str  # in words
    wrap: str  # a function of a module. It is given the subject, and then a root around it.
    casts: bool = False  # the reference is then the subject with 16-bit weights and operands
    state: str = "net.named_parameters()"  # what it casts
    result: str = "{}"  # what it does to the outputs
    rounds: bool = False  # gradients pass through 16 bits on their way between ranks


_IMPORTS = {
    "DDP": "from torch.nn.parallel import DistributedDataParallel as DDP; "
    "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks",
    "FSDP": "from torch.distributed import fsdp; import torch.distributed.fsdp.sharded_grad_scaler",
    "FSDP2": "from torch.distributed import fsdp; "
    "from torch.distributed.device_mesh import init_device_mesh",
}


def _ddp() -> Iterator[Wrapper]:
    yield Wrapper("DDP", "", "DDP")
    hook = "default_hooks.fp16_compress_hook"
    hooked = (
        f"(d := DDP(m, gradient_as_bucket_view=True), amp and d.register_comm_hook(None, {hook}))"
    )
    yield Wrapper("DDP", "a 16-bit hook", f"lambda m: {hooked}[0]", rounds=True)


def _fsdp(device: str) -> Iterator[Wrapper]:
    gpu = 'torch.device("cpu")' if device == "cpu" else "0"
    wrap = f"lambda m: fsdp.FullyShardedDataParallel(m, use_orig_params=True, device_id={gpu}"
    yield Wrapper("FSDP", "", f"{wrap})")
    policy = f"{wrap}, mixed_precision=fsdp.MixedPrecision({{}}, cast_forward_inputs=True))".format
    yield Wrapper("FSDP", "a 16-bit policy", policy("low"), casts=True)
    yield Wrapper(
        "FSDP",
        "fp32 reduction and 16-bit buffers",
        policy("low, torch.float32, low"),
        casts=True,
        state="(*net.named_parameters(), *net.named_buffers())",
    )


def _fsdp2() -> Iterator[Wrapper]:
    if not hasattr(importlib.import_module("torch.distributed.fsdp"), "fully_shard"):
        return
    wrap = "lambda m: fsdp.fully_shard(m, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),))"
    policy = f"{wrap}, mp_policy=fsdp.MixedPrecisionPolicy({{}}))".format
    yield Wrapper("FSDP2", "", f"{wrap})")
    yield Wrapper("FSDP2", "a 16-bit policy", policy("low"), casts=True)
    yield Wrapper(
        "FSDP2",
        "fp32 reduction and outputs",
        policy("low, torch.float32, torch.float32"),
        casts=True,
        result="[t.float() for t in tensors({})]",
    )
    yield Wrapper("FSDP2", "16-bit reduction", policy("None, low"), rounds=True)


def _transform(wrapper: Wrapper, inner: str = "self.net(*xs)") -> Transform:
    floats = "[x.{} if x.is_floating_point() else x for x in xs]"
    setup = (
        _ONE_RANK,
        "class Root(torch.nn.Sequential):",
        f"    def forward(self, *xs): xs = {floats.format('float()')}; return {inner}",
        "root, low = Root(), amp or torch.float32",
        f"wrap = {wrapper.wrap}",
        "root.net = wrap(net) if tried else net" if wrapper.casts else "root.net = net",
    )
    weights = f"{{name: t.to(low) for name, t in {wrapper.state} if t.is_floating_point()}}"
    cast = f"torch.func.functional_call(net, {weights}, tuple({floats.format('to(low)')}))"
    imports = "import torch.distributed as dist, torch.utils.checkpoint as cp"
    return Transform(
        " with ".join(filter(None, [wrapper.family, wrapper.options])),
        wrapper.family,
        "wrap(root)",
        f"lambda *xs: {wrapper.result.format(cast)}" if wrapper.casts else "net",
        setup,
        (f"{imports}; {_IMPORTS[wrapper.family]}",),
        gradients=_GRADIENTS,
        rounds=wrapper.rounds,
    )


def _and(transform: Transform, words: str, *backward: str) -> Transform:
    return dataclasses.replace(
        transform, name=f"{transform.name}, {words}", backward=backward or transform.backward
    )


def _scaled(transform: Transform, device: str) -> Iterator[Transform]:
    if not (scaler := choosing.scaler_call(device)):
        return
    if transform.family == "FSDP":
        scaler = "fsdp.sharded_grad_scaler.ShardedGradScaler(" + "DEVICE, " * at_least("2.3")
    yield _and(
        transform,
        "its scaler",
        f"scaler = {scaler}init_scale=64.0, enabled=tried and bool(amp))",
        "scaler.scale(loss).backward()",
        "scaler.unscale_(torch.optim.SGD(net.parameters(), lr=1))",
        "for t in inputs: t.grad = t.grad if t.grad is None else t.grad / scaler.get_scale()",
    )


def _clipped(transform: Transform) -> Transform:
    clip = "torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)"
    if transform.family == "FSDP":
        clip = f"f.clip_grad_norm_(0.1) if tried else {clip}"
    return _and(transform, "clipping", _BACKWARD, clip)


def _earlier(family: str) -> Iterator[Earlier]:
    unsynced: tuple[str, ...] = (
        "with f.no_sync() if tried else region(None):",
        *(f"    {line}" for line in (_PASS, _BACKWARD)),
    )
    if family == "FSDP2":
        sync = "if tried: f.set_requires_gradient_sync({})".format
        unsynced = (sync(False), _PASS, _BACKWARD, sync(True))
    frozen = f"{_FIRST_WEIGHT}.requires_grad_({{}})".format
    step = "torch.optim.SGD(net.parameters(), lr=0.01).step()"
    yield choosing.AFTER_NO_GRAD
    yield choosing.AFTER_FROZEN
    yield Earlier("after a step", (_PASS, _BACKWARD, step), False)
    yield Earlier("after a pass without synchronizing", unsynced, False)
    yield Earlier("with a weight that joins late", (frozen(False), *unsynced, frozen(True)), False)


def _in_a_loop(sample: Sample, transform: Transform, device: str) -> Iterator[SweepTrial]:
    saved = "zip((f if tried else net).state_dict().values(), net.parameters())"  # not the buffers
    state = f"out = [{_WHOLE} for t, _ in {saved}]"
    frozen = (f"{_FIRST_WEIGHT}.requires_grad_(False)", *transform.setup)
    for each in (
        _clipped(transform),
        _and(transform, "its state_dict", _BACKWARD, state),
        dataclasses.replace(_and(transform, "a frozen weight"), setup=frozen),
        dataclasses.replace(_and(transform, "the policy alone"), region="region(None)"),
    ):
        yield from trials(sample, each, device)
    if transform.family == "FSDP2" and hasattr(torch.Tensor, "grad_dtype"):
        asking = (
            "for w in net.parameters(): w.data = w.to(amp or w.dtype); w.grad_dtype = torch.float"
        )
        wide = _and(transform, "16-bit weights that ask for fp32 gradients")
        yield from trials(
            sample, dataclasses.replace(wide, setup=(asking, *transform.setup)), device
        )
    yield from trials(sample, transform, device, training=False)
    for earlier in _earlier(transform.family):
        yield from trials(sample, transform, device, earlier=earlier)


def _compiled(sample: Sample, wrapper: Wrapper, device: str) -> Iterator[SweepTrial]:
    """Dynamo cuts a graph at each wrapper, and at each of DDP's buckets."""
    if wrapper.wrap == "DDP":
        wrapper = dataclasses.replace(wrapper, wrap="lambda m: DDP(m, bucket_cap_mb=1)")
        sample = _THREE_BUCKETS
    transform = _and(_transform(wrapper), "compiled")
    tried = f'torch.compile({transform.tried}, backend="aot_eager")'
    transform = dataclasses.replace(transform, tried=tried, compiles=True)
    yield from trials(sample, transform, device)
    if not wrapper.options:
        yield choosing.with_own_block(sample, transform, device)


def distributed(subject: Subject, device: str) -> Iterator[SweepTrial]:
    first = subject.samples[0]
    for wrapper in (*_ddp(), *_fsdp(device), *_fsdp2()):
        plain = _transform(wrapper)
        transforms = [plain, *_scaled(plain, device)]
        for reentrant in (False, True):
            checkpoint = _transform(
                wrapper, f"cp.checkpoint(self.net, *xs, use_reentrant={reentrant})"
            )
            transforms.append(_and(checkpoint, f"a {'reentrant ' * reentrant}checkpoint"))
        for transform in transforms:
            yield from trials(first, transform, device)
        if wrapper.options and subject.name in (choosing.MLP, "torch.nn.BatchNorm2d"):
            yield from _in_a_loop(first, plain, device)
        if subject.name == choosing.MLP and choosing.has_compile():
            yield from _compiled(first, wrapper, device)


def _on_two_ranks(transform: Transform) -> Transform:
    backward, gradients = transform.backward, transform.gradients
    if transform.family == "FSDP":  # each rank has a part of each gradient
        whole = "f.summon_full_params(f, with_grads=True) if tried else region(None)"
        backward, gradients = (*backward, f"with {whole}: grads = {gradients}"), "grads"
    return dataclasses.replace(
        _and(transform, "two ranks", *backward),
        setup=transform.setup[1:],
        imports=(*transform.imports, "import multiprocessing, pickle, socket, tempfile"),
        gradients=gradients,
        around=_TWO_RANKS,
    )


def two_ranks(subject: Subject, device: str) -> Iterator[SweepTrial]:
    """On a CPU alone: a fork cannot use the GPU that its parent has."""
    wrappers = (*_ddp(), *_fsdp(device), *_fsdp2()) if device == "cpu" else ()
    for transform in (_transform(wrapper) for wrapper in wrappers if wrapper.options):
        for each in (_clipped(transform), *_scaled(transform, device)):
            yield from trials(subject.samples[0], _on_two_ranks(each), device)
