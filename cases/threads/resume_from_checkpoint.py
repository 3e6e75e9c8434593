"""A resumed run dies with "No inf checks were recorded for this optimizer"

The poster saved and loaded the model, the optimizer and the scaler, and suspected the loading of
that state. Loading is innocent: a correct resume equals the uninterrupted run, bit for bit on the
CPU, and moving the optimizer's state to the device changes nothing.

The assertion means that none of the optimizer's parameters has a gradient. On resume that happens
when the optimizer holds tensors that the model no longer uses: the model was built again after the
optimizer, or loaded with `assign=True`. The thread never shows that part of the code, so this
cause is inferred. The fix is to build the optimizer last, or to load into the existing tensors.

The poster's workaround cures nothing. With autocast off the assertion remains. With the scaler off
it goes, and the run goes on without a single weight moving, as it does in bf16.

The last replies meet the same error under DDP and with CUDA graphs.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from ampsuite.case import Case, Control, Run, Scenario, Steps, Workload, needs, symptoms
from ampsuite.case.model import save_and_load
from ampsuite.compat.api import growth_counter
from ampsuite.models.loop import train
from ampsuite.models.toy import Batches
from ampsuite.models.vision import images, resnet, timed_resnet

STEPS = 12


class SignMomentum(torch.optim.Optimizer):
    """Stands in for the poster's own optimizers."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.sub_(momentum.lerp_(weight.grad, 0.5).sign(), alpha=group["lr"])


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.02, momentum=0.9),
    "adam": lambda weights: torch.optim.Adam(weights, lr=0.02),
    "radam": lambda weights: torch.optim.RAdam(weights, lr=0.3),
    "custom": lambda weights: SignMomentum(weights, lr=0.01),
}


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def train_and_save(run: Run, model: nn.Module, batches: Batches, optimizer: Any) -> dict[str, Any]:
    """The job before the interruption, which takes four steps."""
    scaler = run.scaler(growth_interval=3)
    list(train(run, model, islice(batches, 4), optimizer, scaler, cross_entropy))
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
    return save_and_load({name: part.state_dict() for name, part in parts.items()})


def load(checkpoint: dict[str, Any], model: nn.Module, optimizer: Any, scaler: Any) -> None:
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    scaler.load_state_dict(checkpoint["scaler"])


def carry_on(run: Run, model: nn.Module, batches: Batches, optimizer: Any, scaler: Any) -> Steps:
    run.track(model)
    yield from train(run, model, batches, optimizer, scaler, cross_entropy)
    if scaler.is_enabled():
        run.note(clean_steps=growth_counter(scaler))


def uninterrupted(run: Run) -> Steps:
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    model, batches = resnet(run), images(run, seed=torch.distributed.get_rank() if has_ranks else 0)
    optimizer = OPTIMIZERS[run.variant or "sgd"](model.parameters())
    scaler = run.scaler(growth_interval=3)
    wrap = DistributedDataParallel if has_ranks else lambda model: model
    list(train(run, wrap(model), islice(batches, 4), optimizer, scaler, cross_entropy))
    yield from carry_on(run, wrap(model), batches, optimizer, scaler)


def rebuilds_the_model(run: Run) -> Steps:
    make_optimizer = OPTIMIZERS[run.variant]
    model, batches = resnet(run), images(run)
    checkpoint = train_and_save(run, model, batches, make_optimizer(model.parameters()))

    # The job starts again.
    model = resnet(run)
    optimizer = make_optimizer(model.parameters())
    scaler = run.scaler()
    model = resnet(run)  # the optimizer still holds the weights of the model before this one
    load(checkpoint, model, optimizer, scaler)
    yield from carry_on(run, model, batches, optimizer, scaler)


def resumes_any_optimizer(run: Run) -> Steps:
    make_optimizer = OPTIMIZERS[run.variant]
    model, batches = resnet(run), images(run)
    checkpoint = train_and_save(run, model, batches, make_optimizer(model.parameters()))

    # The job starts again.
    model = resnet(run)
    optimizer = make_optimizer(model.parameters())
    scaler = run.scaler()
    load(checkpoint, model, optimizer, scaler)
    yield from carry_on(run, model, batches, optimizer, scaler)


def resume(run: Run, assign: bool) -> Steps:
    model, batches = resnet(run), images(run)
    checkpoint = train_and_save(run, model, batches, sgd(model))

    # The job starts again.
    model = resnet(run)
    optimizer, scaler = sgd(model), run.scaler()
    model.load_state_dict(checkpoint["model"], assign=assign)
    optimizer.load_state_dict(checkpoint["optimizer"])
    scaler.load_state_dict(checkpoint["scaler"])
    yield from carry_on(run, model, batches, optimizer, scaler)


def assigns_new_tensors(run: Run) -> Steps:
    yield from resume(run, assign=True)


def copies_into_the_tensors(run: Run) -> Steps:
    yield from resume(run, assign=False)


def restart(run: Run, rebuild: bool) -> tuple[nn.Module, Batches, Any, Any]:
    model, batches = resnet(run), images(run)
    checkpoint = train_and_save(run, model, batches, sgd(model))

    # The job starts again.
    model = resnet(run)
    optimizer, scaler = sgd(model), run.scaler()
    if rebuild:
        model = resnet(run)  # the optimizer still holds the weights of the model before this one
    load(checkpoint, model, optimizer, scaler)
    return model, batches, optimizer, scaler


def rebuilds_and_moves_the_state(run: Run) -> Steps:
    model, batches, optimizer, scaler = restart(run, rebuild=True)
    for state in optimizer.state.values():
        state.update({name: tensor.to(run.device) for name, tensor in state.items()})
    yield from carry_on(run, model, batches, optimizer, scaler)


def moves_the_state(run: Run) -> Steps:
    model, batches, optimizer, scaler = restart(run, rebuild=False)
    for state in optimizer.state.values():
        state.update({name: tensor.to(run.device) for name, tensor in state.items()})
    yield from carry_on(run, model, batches, optimizer, scaler)


def turns_autocast_off(run: Run) -> Steps:
    model, batches, optimizer, scaler = restart(run, rebuild=True)
    model.forward = torch.autocast(run.device, enabled=False)(model.forward)  # in fp32
    yield from carry_on(run, model, batches, optimizer, scaler)


def turns_the_scaler_off(run: Run) -> Steps:
    model, batches, optimizer, scaler = restart(run, rebuild=True)
    scaler = run.scaler(enabled=False)
    yield from carry_on(run, model, batches, optimizer, scaler)


def resumes(run: Run) -> Steps:
    model, batches, optimizer, scaler = restart(run, rebuild=False)
    yield from carry_on(run, model, batches, optimizer, scaler)


def rebuilds_under_ddp(run: Run) -> Steps:
    model = DistributedDataParallel(resnet(run))
    batches = images(run, seed=torch.distributed.get_rank())
    checkpoint = train_and_save(run, model, batches, sgd(model))

    # The job starts again.
    model = DistributedDataParallel(resnet(run))
    optimizer, scaler = sgd(model), run.scaler()
    model = DistributedDataParallel(resnet(run))  # the optimizer holds the previous one's weights
    load(checkpoint, model, optimizer, scaler)
    yield from carry_on(run, model, batches, optimizer, scaler)


def resumes_under_ddp(run: Run) -> Steps:
    model = DistributedDataParallel(resnet(run))
    batches = images(run, seed=torch.distributed.get_rank())
    checkpoint = train_and_save(run, model, batches, sgd(model))

    # The job starts again.
    model = DistributedDataParallel(resnet(run))
    optimizer, scaler = sgd(model), run.scaler()
    load(checkpoint, model, optimizer, scaler)
    yield from carry_on(run, model, batches, optimizer, scaler)


def replay_graph(
    run: Run, model: nn.Module, batches: Batches, optimizer: Any, scaler: Any
) -> Steps:
    remaining = list(batches)
    x, y = (tensor.clone() for tensor in remaining[0])
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            with run.autocast(cache_enabled=False):
                loss = cross_entropy(model(x), y)
            scaler.scale(loss).backward()
        del loss  # its graph would tie the weights to this stream
    torch.cuda.current_stream().wait_stream(warm_up)
    model.zero_grad(set_to_none=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with run.autocast(cache_enabled=False):
            loss = cross_entropy(model(x), y)
        scaler.scale(loss).backward()
    run.track(model)
    for inputs, labels in remaining:
        x.copy_(inputs)
        y.copy_(labels)
        graph.replay()
        scaler.step(optimizer)  # it reads a value, so it stays outside the graph
        scaler.update()
        yield loss.detach()
    if scaler.is_enabled():
        run.note(clean_steps=growth_counter(scaler))


def rebuilds_and_captures(run: Run) -> Steps:
    yield from replay_graph(run, *restart(run, rebuild=True))


def resumes_and_captures(run: Run) -> Steps:
    yield from replay_graph(run, *restart(run, rebuild=False))


def timed(run: Run) -> Steps:
    model, batches = timed_resnet(run)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    yield from carry_on(run, model, batches, optimizer, run.scaler())


EQUALS_UNINTERRUPTED: dict[str, Any] = {
    "twin": uninterrupted,
    "exact": True,
    "steps": STEPS,
    "precisions": ["fp16", "bf16"],
}


def stale(name: str, broken: Any, fixed: Any = resumes, **options: Any) -> Scenario:
    options = {"expect": symptoms.NO_CHECKS_FOR_OPTIMIZER, **EQUALS_UNINTERRUPTED, **options}
    options["without_fp16"] = symptoms.NO_WEIGHT_MOVES
    return Scenario(
        name, broken, fixed, cause="optimizer-params-replaced", inferred=True, **options
    )


CASE = Case(
    Control(
        "correct-resume", resumes_any_optimizer, variants=list(OPTIMIZERS), **EQUALS_UNINTERRUPTED
    ),
    stale(
        "model-rebuilt",
        rebuilds_the_model,
        resumes_any_optimizer,
        fix="Load the checkpoint into the model that the optimizer was built from, instead of "
        "building the model again.",
        variants=list(OPTIMIZERS),
        precisions=["fp16", "bf16", "fp32"],
    ),
    stale(
        "assign",
        assigns_new_tensors,
        copies_into_the_tensors,
        fix="Load without `assign=True`, which replaces the tensors that the optimizer holds.",
        needs=[needs.torch_from("2.1", "`assign=True`")],
    ),
    stale(
        "state-moved",
        rebuilds_and_moves_the_state,
        moves_the_state,
        doc="The poster's first attempt changes nothing.",
        fix="Do not build the model again after the optimizer. Moving the optimizer's state makes"
        " no difference.",
    ),
    stale(
        "autocast-off",
        turns_autocast_off,
        doc="The workaround as written still raises.",
        fix="Do not build the model again after the optimizer. Autocast can then stay on.",
    ),
    stale(
        "scaler-off",
        turns_the_scaler_off,
        doc="The workaround as described hides the error, and nothing is learned.",
        fix="Do not build the model again after the optimizer. The scaler can then stay on.",
        expect=symptoms.NO_WEIGHT_MOVES,
        needs=[needs.OnlyInFp16("there is no scaler to turn off")],
    ),
    Control("ddp-correct-resume", resumes_under_ddp, ranks=True, **EQUALS_UNINTERRUPTED),
    stale(
        "ddp-model-rebuilt",
        rebuilds_under_ddp,
        resumes_under_ddp,
        fix="Do not build the model again after the optimizer.",
        ranks=True,
    ),
    stale(
        "cuda-graphs",
        rebuilds_and_captures,
        resumes_and_captures,
        fix="Do not build the model again after the optimizer.",
        needs=[needs.cuda],
    ),
    sources=[
        "https://discuss.pytorch.org/t/resume-training-with-mixed-precision-lead-to-no-inf-checks-were-recorded-for-this-optimizer/115828"
    ],
    needs=[needs.torchvision],
    workloads=[Workload(timed, tiny=("two ResNet blocks, width 32", 8), full=("ResNet-50", 256))],
)
