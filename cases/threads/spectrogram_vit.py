"""A ViT on spectrograms dies with "No inf checks were recorded prior to update"

The poster saw the loss fall to about 1e-5 and then to 0 just before the assertion, and suspected
that zero. It is innocent: the loop as posted trains, and so does one that meets a loss of exactly
zero.

The assertion has one condition: `update()` ran with no `step()` or `unscale_()` since the last
`update()`. The thread's traceback shows `update()` among lines that the posted loop lacks, so the
real loop was another. Which of the three ways here it took is inferred. The fix for each is one
`scaler.step()` and one `update()` an iteration, or neither.

The zero is a second, separate fault, also inferred: a squared error that is kept in fp16 rounds to
0 where fp32 gives 1e-8, and without a scaler small gradients round to 0 too. Square in fp32, and
keep the scaler on.

bf16 avoids all of these: it has fp32's range, and so needs no scaler.
"""

from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import CORRECT, Case, Control, Run, Scenario, Steps, Workload, needs, symptoms
from ampsuite.models.audio import SpectrogramViT, spectrograms, timed_vit
from ampsuite.models.loop import train
from ampsuite.models.toy import Batches

STEPS = 12


def setup(run: Run) -> tuple[SpectrogramViT, Batches, torch.optim.Optimizer]:
    model = run.track(SpectrogramViT().to(run.device))
    return model, spectrograms(run), torch.optim.Adam(model.parameters(), lr=2e-3)


def as_posted(run: Run) -> Steps:
    model, batches, optimizer = setup(run)
    scaler = run.scaler()
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x).float(), y)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss


def timed(run: Run) -> Steps:
    model, batches = timed_vit(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    scaler = run.scaler()
    run.track(model)
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x).float(), y)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss


def meets_a_zero_loss(run: Run) -> Steps:
    model, batches, optimizer = setup(run)
    scaler = run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            predicted = model(x).float()
            loss = mse_loss(predicted, predicted.detach() if step == 3 else y)  # 0 on step 3
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss


def skips_the_step_alone(run: Run) -> Steps:
    model, batches, optimizer = setup(run)
    scaler = run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            predicted = model(x).float()
            loss = mse_loss(predicted, predicted.detach() if step == 3 else y)  # 0 on step 3
        if loss > 0:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss


def skips_step_and_update(run: Run) -> Steps:
    model, batches, optimizer = setup(run)
    scaler = run.scaler()
    for step, (x, y) in enumerate(batches):
        with run.autocast():
            predicted = model(x).float()
            loss = mse_loss(predicted, predicted.detach() if step == 3 else y)  # 0 on step 3
        if loss > 0:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        yield loss


def updates_twice(run: Run) -> Steps:
    model, batches, optimizer = setup(run)
    scaler = run.scaler()
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x).float(), y)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scaler.update()
        yield loss


def steps_the_optimizer_itself(run: Run) -> Steps:
    model, batches, optimizer = setup(run)
    scaler = run.scaler()
    for x, y in batches:
        with run.autocast():
            loss = mse_loss(model(x).float(), y)
            scaler.scale(loss).backward()
        optimizer.step()
        scaler.update()
        optimizer.zero_grad()
        yield loss


def faint_setup(run: Run, gain: float) -> tuple[torch.nn.Module, Batches, torch.optim.Optimizer]:
    """Scales the outputs and the targets down by `gain`, so that the errors are tiny."""
    model, batches = run.track(SpectrogramViT().to(run.device)), spectrograms(run)
    model.head.register_forward_hook(lambda module, inputs, output: output * gain)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, eps=1e-16)
    return model, ([x, y * gain] for x, y in batches), optimizer


def squares_in_fp16(run: Run) -> Steps:
    model, batches, optimizer = faint_setup(run, gain=1e-4)

    def squared_error(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        d = predicted - y.to(predicted.dtype)
        return (d * d).mean()

    scaler = run.scaler(init_scale=2.0**15)
    yield from train(run, model, batches, optimizer, scaler, squared_error)


def squares_in_fp32(run: Run) -> Steps:
    model, batches, optimizer = faint_setup(run, gain=1e-4)

    def squared_error(predicted: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        d = predicted.float() - y
        return (d * d).mean()

    scaler = run.scaler(init_scale=2.0**15)
    yield from train(run, model, batches, optimizer, scaler, squared_error)


def has_no_scaler(run: Run) -> Steps:
    model, batches, optimizer = faint_setup(run, gain=1e-4)
    scaler = run.scaler(enabled=False)
    yield from train(run, model, batches, optimizer, scaler)


def has_a_scaler(run: Run) -> Steps:
    model, batches, optimizer = faint_setup(run, gain=1e-4)
    scaler = run.scaler(init_scale=2.0**24)
    yield from train(run, model, batches, optimizer, scaler)


BOTH: dict[str, Any] = {"precisions": ["fp16", "bf16"], "steps": STEPS}
AVOIDED_BY_BF16: dict[str, Any] = {**BOTH, "without_fp16": CORRECT, "inferred": True}
IN_FP32_TOO: dict[str, Any] = {**AVOIDED_BY_BF16, "precisions": ["fp16", "bf16", "fp32"]}

CASE = Case(
    Control("as-posted", as_posted, doc="The poster's loop trains.", **BOTH),
    Control("zero-loss", meets_a_zero_loss, doc="A zero loss does not raise.", **BOTH),
    Scenario(
        "step-skipped",
        skips_the_step_alone,
        skips_step_and_update,
        doc="A guard against the zero loss skips the step, and not the update.",
        cause="update-without-step",
        fix="When you skip `scaler.step()`, skip `scaler.update()` too.",
        expect=symptoms.NO_CHECKS_BEFORE_UPDATE,
        **IN_FP32_TOO,
    ),
    Scenario(
        "update-twice",
        updates_twice,
        as_posted,
        cause="update-without-step",
        fix="Call `scaler.update()` once per iteration.",
        expect=symptoms.NO_CHECKS_BEFORE_UPDATE,
        **AVOIDED_BY_BF16,
    ),
    Scenario(
        "plain-step",
        steps_the_optimizer_itself,
        as_posted,
        cause="scaler-bypassed",
        fix="Call `scaler.step(optimizer)` instead of `optimizer.step()`.",
        expect=symptoms.NO_CHECKS_BEFORE_UPDATE,
        **AVOIDED_BY_BF16,
    ),
    Scenario(
        "loss-underflow",
        squares_in_fp16,
        squares_in_fp32,
        doc="`d * d` stays fp16 under CUDA's autocast too; `d ** 2` and `mse_loss` do not.",
        cause="underflow",
        fix="Cast the prediction to fp32 before squaring the error.",
        expect=symptoms.ZERO_LOSS,
        needs=[needs.fp16],
        **AVOIDED_BY_BF16,
    ),
    Scenario(
        "gradient-underflow",
        has_no_scaler,
        has_a_scaler,
        cause="fp16-without-scaler",
        fix="Enable the `GradScaler`, with a scale high enough for these gradients.",
        expect=symptoms.NO_WEIGHT_MOVES,
        needs=[needs.fp16],
        **AVOIDED_BY_BF16,
    ),
    sources=[
        'Q&A post "Scaler.update() - AssertionError: No inf checks were recorded prior to update"'
    ],
    needs=[needs.torchvision, needs.torchaudio],
    workloads=[Workload(timed, tiny=("one-layer ViT, width 192", 4), full=("ViT-B/16", 128))],
)
