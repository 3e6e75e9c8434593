"""A second optimizer is stepped in an iteration that ran no backward for it

With two optimizers, one often trains only on some iterations. Stepping it on the others finds no
gradient, and the scaler asserts. Step an optimizer only when its loss went through backward.
"""

from torch.nn.functional import mse_loss

from ampsuite.case import Case, Run, Scenario, Steps, symptoms
from ampsuite.models.toy import mlp, regression, sgd


def steps_both_always(run: Run) -> Steps:
    (model, batches), critic = regression(run), mlp(run)
    optimizer = sgd(model)
    critic_optimizer = sgd(critic)
    scaler = run.scaler()
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad(set_to_none=True)
        critic_optimizer.zero_grad(set_to_none=True)
        with run.autocast():
            loss, critic_loss = mse_loss(model(x), y), mse_loss(critic(x), -y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        if step % 2 == 0:
            scaler.scale(critic_loss).backward()
        scaler.step(critic_optimizer)
        scaler.update()
        yield loss


def steps_after_backward(run: Run) -> Steps:
    (model, batches), critic = regression(run), mlp(run)
    optimizer = sgd(model)
    critic_optimizer = sgd(critic)
    scaler = run.scaler()
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad(set_to_none=True)
        critic_optimizer.zero_grad(set_to_none=True)
        with run.autocast():
            loss, critic_loss = mse_loss(model(x), y), mse_loss(critic(x), -y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        if step % 2 == 0:
            scaler.scale(critic_loss).backward()
            scaler.step(critic_optimizer)
        scaler.update()
        yield loss


CASE = Case(
    Scenario(
        "idle-optimizer",
        steps_both_always,
        steps_after_backward,
        cause="step-without-backward",
        fix="Step the second optimizer only in iterations that ran backward on its loss.",
        expect=symptoms.NO_CHECKS_FOR_OPTIMIZER,
        inferred=True,
    ),
    sources=["https://github.com/Lightning-AI/pytorch-lightning/issues/7792"],
)
