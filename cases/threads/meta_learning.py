"""An in-place inner update leaves the outer optimizer with "No inf checks"

The poster meta-learns synthetic inputs and a learning rate through an inner SGD loop. To save
memory they moved the inner update under `no_grad` and made it in place, believing that it needs no
gradient. But that update is the only path from the outer loss to what is meta-learned. With it cut,
the outer optimizer has no gradient at all and `scaler.step` raises. The fix is the out-of-place
update that they started with. The thread confirms that fix; the explanation is ours.

A reply suggests scaling the loss by hand. That works, and matches fp32, as long as the gradients
are divided by the scale before they are applied.

The thread ends by blaming Adam for 20 GB. Adam's state is two numbers for each meta-learned one.
What grows is the graph that `create_graph` keeps, with every inner step: the `memory` scenario
gives both in bytes. That this was the poster's 20 GB is inferred.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import cross_entropy

from ampsuite.case import (
    Case,
    Control,
    Invariant,
    Run,
    Scenario,
    Steps,
    Symptom,
    Workload,
    symptoms,
)
from ampsuite.compat.api import functional_call
from ampsuite.models.text import Classifier, sentences

STEPS = 8
Weights = dict[str, torch.Tensor]


class Distillation(torch.nn.Module):
    """Synthetic sentences and a learning rate, which are to teach a fresh classifier."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        learner = Classifier(run.full_size, run.timed).to(run.device)
        self.start = {name: weight.detach() for name, weight in learner.named_parameters()}
        self.classify = lambda weights, inputs: functional_call(learner, weights, inputs)
        self.batches = sentences(run, learner.width)
        count, length = (max(2, (run.batch_size or 0) // 8), 128) if run.full_size else (2, 6)
        self.inputs = torch.nn.Parameter(torch.randn(count, length, learner.width).to(run.device))
        self.topics = torch.arange(count, device=run.device) % 2
        self.lr = torch.nn.Parameter(torch.tensor(0.001 if run.timed else 0.1).to(run.device))

    def fresh_weights(self) -> Weights:
        return {name: weight.clone().requires_grad_() for name, weight in self.start.items()}

    def inner_gradients(self, weights: Weights) -> Weights:
        with self.run.autocast():
            logits = self.classify(weights, self.inputs)
            loss = cross_entropy(logits.float(), self.topics)
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        return dict(zip(weights, gradients, strict=True))

    def outer_loss(self, weights: Weights, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with self.run.autocast():
            return cross_entropy(self.classify(weights, x).float(), y)


def setup(run: Run) -> tuple[Distillation, torch.optim.Optimizer]:
    task = run.track(Distillation(run))
    slowed = 1e-3 if run.timed else 1.0  # a timed run goes on for long, and must not converge
    groups = [
        {"params": [task.inputs], "lr": 0.1 * slowed},
        {"params": [task.lr], "lr": 1e-4 * slowed},
    ]
    return task, torch.optim.Adam(groups)


def updates_in_place(run: Run) -> Steps:
    task, optimizer = setup(run)
    scaler = run.scaler()
    for x, y in task.batches:
        weights = task.fresh_weights()
        for _ in range(2):
            gradients = task.inner_gradients(weights)
            with torch.no_grad():
                for name, weight in weights.items():
                    weight -= task.lr * gradients[name]
        loss = task.outer_loss(weights, x, y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(task.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def updates_out_of_place(run: Run) -> Steps:
    task, optimizer = setup(run)
    scaler = run.scaler()
    for x, y in task.batches:
        weights = task.fresh_weights()
        for _ in range(2):
            gradients = task.inner_gradients(weights)
            weights = {name: w - task.lr * gradients[name] for name, w in weights.items()}
        loss = task.outer_loss(weights, x, y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(task.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def adapt(task: Distillation, inner_steps: int = 2) -> Weights:
    weights = task.fresh_weights()
    for _ in range(inner_steps):
        gradients = task.inner_gradients(weights)
        weights = {name: w - task.lr * gradients[name] for name, w in weights.items()}
    return weights


def applies_scaled_gradients(run: Run) -> Steps:
    task = run.track(Distillation(run))
    scaler = run.scaler()
    for x, y in task.batches:
        loss = task.outer_loss(adapt(task), x, y)
        gradients = torch.autograd.grad(scaler.scale(loss), [task.inputs, task.lr])
        with torch.no_grad():
            task.inputs.sub_(10 * gradients[0])
            task.lr.sub_(0.01 * gradients[1])
        yield loss


def unscales_by_hand(run: Run) -> Steps:
    task = run.track(Distillation(run))
    scaler = run.scaler()
    for x, y in task.batches:
        loss = task.outer_loss(adapt(task), x, y)
        gradients = torch.autograd.grad(scaler.scale(loss), [task.inputs, task.lr])
        with torch.no_grad():
            task.inputs.sub_(10 * gradients[0] / scaler.get_scale())
            task.lr.sub_(0.01 * gradients[1] / scaler.get_scale())
        yield loss


def bytes_kept(build_graph: Callable[[], object]) -> int:
    """The tensors that autograd saves, each counted once."""
    kept: dict[int, torch.Tensor] = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        kept.setdefault(tensor.data_ptr(), tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        build_graph()
    return sum(tensor.numel() * tensor.element_size() for tensor in kept.values())


def memory(run: Run) -> None:
    task, optimizer = setup(run)
    task.outer_loss(adapt(task), *next(task.batches)).backward()
    optimizer.step()
    moments = [s[name] for s in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    adam = sum(moment.numel() * moment.element_size() for moment in moments)
    one, four = bytes_kept(lambda: adapt(task, 1)), bytes_kept(lambda: adapt(task, 4))
    run.note(adam_state_bytes=adam, graph_bytes_one_step=one, graph_bytes_four_steps=four)
    run.check("Adam's state", adam, 2 * 4 * sum(each.numel() for each in task.parameters()))
    run.check("one inner step's graph outweighs Adam", one > 10 * adam, True)
    run.check("graph for four inner steps over one", four / one, 4.0, atol=0.5)


# Whether the loss then diverges, or sits at exactly 0, depends on the seed.
THROWN_OFF = Symptom(
    "nothing raises, and what is meta-learned ends ten times too large, or not finite",
    lambda broken, fixed: not broken.weights.norm() < 10 * fixed.weights.norm(),
)

CASE = Case(
    Scenario(
        "in-place-inner-step",
        updates_in_place,
        updates_out_of_place,
        cause="graph-detached",
        expect=symptoms.NO_CHECKS_FOR_OPTIMIZER,
        steps=STEPS,
    ),
    Control("manual-scaling", unscales_by_hand, doc="The reply's remedy.", steps=STEPS),
    Scenario(
        "scaled-gradients-by-hand",
        applies_scaled_gradients,
        unscales_by_hand,
        cause="scaler-bypassed",
        expect=THROWN_OFF,
        inferred=True,
        steps=STEPS,
    ),
    Invariant("memory", memory, doc="Adam's state against the graph that `create_graph` keeps."),
    sources=[
        'PyTorch Forums, "Self.scaler.step(self.d_optimizer): AssertionError: '
        'No inf checks were recorded for this optimizer"'
    ],
    workloads=[
        Workload(
            updates_out_of_place,
            tiny=("one-layer transformer, width 192", 8),
            full=("12-layer transformer, width 768", 256),
        )
    ],
)
