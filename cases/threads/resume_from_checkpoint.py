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
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from ampsuite.case import Case, Control, Run, Scenario, Steps, Workload, needs, symptoms
from ampsuite.compat.api import growth_counter
from ampsuite.models.group import in_ranks
from ampsuite.models.loop import through_disk, train
from ampsuite.models.toy import Batches
from ampsuite.models.vision import images, resnet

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


def data(run: Run) -> Batches:
    return images(run, seed=torch.distributed.get_rank() if in_ranks() else 0)


def first_part(run: Run) -> tuple[dict[str, Any], Batches]:
    """Train until the interruption, and save."""
    model, batches = resnet(run), data(run)
    optimizer = OPTIMIZERS[run.variant or "sgd"](model.parameters())
    scaler = run.scaler(growth_interval=3)
    wrapped = DistributedDataParallel(model) if in_ranks() else model
    list(train(run, wrapped, islice(batches, 4), optimizer, scaler, cross_entropy))
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
    return through_disk({name: part.state_dict() for name, part in parts.items()}), batches


def second_part(
    run: Run, model: torch.nn.Module, batches: Batches, optimizer: Any, scaler: Any
) -> Steps:
    wrapped = DistributedDataParallel(model) if in_ranks() else model
    yield from train(run, run.track(wrapped), batches, optimizer, scaler, cross_entropy)
    if scaler.is_enabled():
        run.note(clean_steps=growth_counter(scaler))


def uninterrupted(run: Run) -> Steps:
    model, batches = resnet(run), data(run)
    optimizer = OPTIMIZERS[run.variant or "sgd"](model.parameters())
    scaler = run.scaler(growth_interval=3)
    wrapped = DistributedDataParallel(model) if in_ranks() else model
    list(train(run, wrapped, islice(batches, 4), optimizer, scaler, cross_entropy))
    del wrapped
    yield from second_part(run, model, batches, optimizer, scaler)


def restore(
    run: Run,
    saved: dict[str, Any],
    rebuild: bool = False,
    scaling: bool = True,
    **loading: bool,
) -> tuple[torch.nn.Module, torch.optim.Optimizer, Any]:
    """Resume."""
    model = resnet(run)
    optimizer = OPTIMIZERS[run.variant or "sgd"](model.parameters())
    scaler = run.scaler(enabled=scaling and run.scaling)
    if rebuild:
        model = resnet(run)
    model.load_state_dict(saved["model"], **loading)
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    return model, optimizer, scaler


def resume(run: Run, move_state: bool = False, autocast: bool = True, **how: bool) -> Steps:
    saved, batches = first_part(run)
    model, optimizer, scaler = restore(run, saved, **how)
    if move_state:
        for state in optimizer.state.values():
            state.update({name: tensor.to(run.device) for name, tensor in state.items()})
    if not autocast:
        run.dtype = torch.float32
    yield from second_part(run, model, batches, optimizer, scaler)


def resumes(run: Run) -> Steps:
    yield from resume(run)


def rebuilds_the_model(run: Run) -> Steps:
    yield from resume(run, rebuild=True)


def assigns_new_tensors(run: Run) -> Steps:
    yield from resume(run, assign=True)


def rebuilds_and_moves_the_state(run: Run) -> Steps:
    yield from resume(run, rebuild=True, move_state=True)


def moves_the_state(run: Run) -> Steps:
    yield from resume(run, move_state=True)


def turns_autocast_off(run: Run) -> Steps:
    yield from resume(run, rebuild=True, autocast=False)


def turns_the_scaler_off(run: Run) -> Steps:
    yield from resume(run, rebuild=True, scaling=False)


def replay_graph(run: Run, rebuild: bool) -> Steps:
    saved, batches = first_part(run)
    model, optimizer, scaler = restore(run, saved, rebuild)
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
    yield from replay_graph(run, rebuild=True)


def resumes_and_captures(run: Run) -> Steps:
    yield from replay_graph(run, rebuild=False)


def steady(run: Run) -> Steps:
    """For timing: the short growth interval above would make steps overflow."""
    model = resnet(run)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    yield from second_part(run, model, data(run), optimizer, run.scaler())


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
    Control("correct-resume", resumes, variants=list(OPTIMIZERS), **EQUALS_UNINTERRUPTED),
    stale(
        "model-rebuilt",
        rebuilds_the_model,
        fix="Load the checkpoint into the model that the optimizer was built from, instead of "
        "building the model again.",
        variants=list(OPTIMIZERS),
        precisions=["fp16", "bf16", "fp32"],
    ),
    stale(
        "assign",
        assigns_new_tensors,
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
    Control("ddp-correct-resume", resumes, ranks=True, **EQUALS_UNINTERRUPTED),
    stale(
        "ddp-model-rebuilt",
        rebuilds_the_model,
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
    workloads=[Workload(steady, tiny=("two ResNet blocks, width 32", 8), full=("ResNet-50", 256))],
)
