"""An in-place inner update leaves the outer optimizer with "No inf checks"

The poster meta-learns synthetic inputs and a learning rate through an inner SGD loop. To save
memory they moved the inner update under `no_grad` and made it in place, believing that it needs no
gradient. But that update is the only path from the outer loss to what is meta-learned. With it cut,
the outer optimizer has no gradient at all and `scaler.step` raises. The fix is the out-of-place
update that they started with. The thread confirms that fix; the explanation is ours.
bf16 only hides the fault: with no scaler nothing raises, and nothing is learned.

A reply suggests scaling the loss by hand. That works, and matches fp32, as long as the gradients
are divided by the scale before they are applied.

The thread ends by blaming Adam for 20 GB. Adam's state is two numbers for each meta-learned one.
What grows is the graph that `create_graph` keeps, with every inner step: the `memory` scenario
gives both in bytes. That this was the poster's 20 GB is inferred.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ampsuite.case import (
    CORRECT,
    Case,
    Control,
    Invariant,
    Run,
    Scenario,
    Steps,
    Symptom,
    Workload,
    needs,
    symptoms,
)
from ampsuite.compat.api import functional_call
from ampsuite.models.text import Classifier, sentences, timed_classifier
from ampsuite.models.toy import Batches

STEPS = 8
Weights = dict[str, torch.Tensor]
Update = Callable[[Weights, Sequence[torch.Tensor], torch.Tensor], Weights]


def setup(run: Run) -> tuple[Classifier, Batches, torch.Tensor, torch.Tensor]:
    """What is meta-learned: two synthetic sentences and a learning rate, to teach a classifier."""
    learner, batches = Classifier().to(run.device), sentences(run)
    inputs = nn.Parameter(torch.randn(2, 6, 16).to(run.device))
    lr = nn.Parameter(torch.tensor(0.1).to(run.device))
    run.track(inputs, lr)
    return learner, batches, inputs, lr


def adam(inputs: torch.Tensor, lr: torch.Tensor, rate: float = 1.0) -> torch.optim.Optimizer:
    groups = [{"params": [inputs], "lr": 0.1 * rate}, {"params": [lr], "lr": 1e-4 * rate}]
    return torch.optim.Adam(groups)


def loss_of(
    run: Run, learner: nn.Module, weights: Weights, x: torch.Tensor, y: torch.Tensor
) -> torch.Tensor:
    with run.autocast():
        return cross_entropy(functional_call(learner, weights, x).float(), y)


def adapt(
    run: Run,
    learner: nn.Module,
    inputs: torch.Tensor,
    lr: torch.Tensor,
    update: Update,
    steps: int = 2,
) -> Weights:
    """The inner loop, which trains a copy of the learner's weights on the synthetic sentences."""
    weights = {k: w.detach().clone().requires_grad_() for k, w in learner.named_parameters()}
    for _ in range(steps):
        loss = loss_of(run, learner, weights, inputs, torch.arange(len(inputs)).to(run.device) % 2)
        grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = update(weights, grads, lr)
    return weights


def meta_train(
    run: Run,
    learner: nn.Module,
    batches: Batches,
    inputs: torch.Tensor,
    lr: torch.Tensor,
    update: Update,
    rate: float = 1.0,
) -> Steps:
    optimizer, scaler = adam(inputs, lr, rate), run.scaler()
    for x, y in batches:
        weights = adapt(run, learner, inputs, lr, update)
        loss = loss_of(run, learner, weights, x, y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([inputs, lr], 10.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def in_place(weights: Weights, grads: Sequence[torch.Tensor], lr: torch.Tensor) -> Weights:
    with torch.no_grad():
        for weight, grad in zip(weights.values(), grads, strict=True):
            weight -= lr * grad
    return weights


def out_of_place(weights: Weights, grads: Sequence[torch.Tensor], lr: torch.Tensor) -> Weights:
    return {name: weights[name] - lr * grad for name, grad in zip(weights, grads, strict=True)}


def updates_in_place(run: Run) -> Steps:
    yield from meta_train(run, *setup(run), update=in_place)


def updates_out_of_place(run: Run) -> Steps:
    yield from meta_train(run, *setup(run), update=out_of_place)


def applies_scaled_gradients(run: Run) -> Steps:
    learner, batches, inputs, lr = setup(run)
    scaler = run.scaler()
    for x, y in batches:
        weights = adapt(run, learner, inputs, lr, out_of_place)
        loss = loss_of(run, learner, weights, x, y)
        gradients = torch.autograd.grad(scaler.scale(loss), [inputs, lr])
        with torch.no_grad():
            inputs.sub_(10 * gradients[0])
            lr.sub_(0.01 * gradients[1])
        yield loss


def unscales_by_hand(run: Run) -> Steps:
    learner, batches, inputs, lr = setup(run)
    scaler = run.scaler()
    for x, y in batches:
        weights = adapt(run, learner, inputs, lr, out_of_place)
        loss = loss_of(run, learner, weights, x, y)
        gradients = torch.autograd.grad(scaler.scale(loss), [inputs, lr])
        gradients = tuple(gradient / scaler.get_scale() for gradient in gradients)
        with torch.no_grad():
            inputs.sub_(10 * gradients[0])
            lr.sub_(0.01 * gradients[1])
        yield loss


def timed(run: Run) -> Steps:
    learner, batches = timed_classifier(run)
    count, length = (max(2, (run.batch_size or 0) // 8), 128) if run.full_size else (2, 6)
    inputs = nn.Parameter(torch.randn(count, length, learner.head.in_features).to(run.device))
    lr = nn.Parameter(torch.tensor(0.001).to(run.device))
    run.track(inputs, lr)
    # A timed run goes on for long, and must not converge.
    yield from meta_train(run, learner, batches, inputs, lr, out_of_place, rate=1e-3)


def memory(run: Run) -> None:
    learner, batches, inputs, lr = setup(run)
    optimizer, graph = adam(inputs, lr), {}
    kept: dict[int, torch.Tensor] = {}  # what autograd saves, each counted once

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        kept.setdefault(tensor.data_ptr(), tensor)
        return tensor.detach()

    for count in (1, 4):
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            weights = adapt(run, learner, inputs, lr, out_of_place, count)
        graph[count] = sum(tensor.numel() * tensor.element_size() for tensor in kept.values())
    loss_of(run, learner, weights, *next(batches)).backward()
    optimizer.step()
    moments = [s[name] for s in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    state = sum(moment.numel() * moment.element_size() for moment in moments)
    run.note(adam_state_bytes=state)
    run.note(graph_bytes_one_step=graph[1], graph_bytes_four_steps=graph[4])
    run.check("Adam's state", state, int(2 * 4 * (inputs.numel() + lr.numel())))
    run.check("one inner step's graph outweighs Adam", graph[1] > 10 * state, True)
    run.check("graph for four inner steps over one", graph[4] / graph[1], 4.0, atol=0.5)


# Whether the loss then diverges, or sits at exactly 0, depends on the seed.
THROWN_OFF = Symptom(
    "nothing raises, and what is meta-learned ends ten times too large, or not finite",
    lambda broken, fixed: not broken.weights.norm() < 10 * fixed.weights.norm(),
    in_weights=True,
)
HAS_A_SCALE = needs.OnlyInFp16("there is no loss scale to apply by hand")

CASE = Case(
    Scenario(
        "in-place-inner-step",
        updates_in_place,
        updates_out_of_place,
        cause="graph-detached",
        fix="Make the inner update out of place and outside `no_grad`, so that it stays in the "
        "graph.",
        expect=symptoms.NO_CHECKS_FOR_OPTIMIZER,
        without_fp16=symptoms.NO_WEIGHT_MOVES,
        precisions=["fp16", "bf16", "fp32"],
        steps=STEPS,
    ),
    Control(
        "manual-scaling",
        unscales_by_hand,
        doc="The reply's remedy.",
        precisions=["fp16", "bf16"],
        needs=[HAS_A_SCALE],
        steps=STEPS,
    ),
    Scenario(
        "scaled-gradients-by-hand",
        applies_scaled_gradients,
        unscales_by_hand,
        cause="scaler-bypassed",
        fix="Divide the gradients by `scaler.get_scale()` before applying them.",
        expect=THROWN_OFF,
        without_fp16=CORRECT,
        precisions=["fp16", "bf16"],
        inferred=True,
        steps=STEPS,
    ),
    Invariant(
        "memory",
        memory,
        doc="Adam's state against the graph that `create_graph` keeps.",
        precisions=["fp16", "bf16"],
    ),
    sources=[
        'PyTorch Forums, "Self.scaler.step(self.d_optimizer): AssertionError: '
        'No inf checks were recorded for this optimizer"'
    ],
    workloads=[
        Workload(
            timed,
            tiny=("one-layer transformer, width 192", 8),
            full=("12-layer transformer, width 768", 256),
        )
    ],
)
