"""Fused Adam fails `assert grad_scale is None and found_inf is None`

The poster passed both `fused=True` and `foreach=True`, got the assertion, and could not get it
again a day later. The thread never found the cause, so ours is inferred.

`fused=True` makes the optimizer promise the scaler that it will unscale and check the gradients
itself. Only the fused kernel can. The assertion is an unfused kernel being handed that job.

On torch 1.13 `foreach=True` wins over `fused=True`, which is the thread's own error; from 2.0 the
constructor refuses the pair. The assertion lives on, since `fused` is also kept for each parameter
group: a group can set it to False, and `load_state_dict` overwrites it with the checkpoint's. The
fix is to make the optimizer and all its groups agree. bf16 has no scaler, and so avoids the
assertion, though not the constructor's refusal.

The poster put a speed-up of 25 to 33% down to `foreach`. The throughput of the three kernels tests
that on the device at hand.
"""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from ampsuite.case import (
    CORRECT,
    Case,
    Control,
    Raises,
    Run,
    Scenario,
    Steps,
    Workload,
    needs,
    symptoms,
)
from ampsuite.case.model import save_and_load
from ampsuite.models.loop import train
from ampsuite.models.text import Classifier, sentences, timed_classifier
from ampsuite.models.toy import regression

KINDS = ["adam", "adamw"]
KERNELS: dict[str, dict[str, Any]] = {
    "for-loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


def adam(run: Run, weights: Any, **flags: Any) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if run.variant == "adamw" else torch.optim.Adam
    return kind(weights, lr=0.01, **flags)


def fused_and_foreach(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = adam(run, model.parameters(), foreach=True, fused=True)
    yield from train(run, model, batches, optimizer, run.scaler())


def foreach_alone(run: Run) -> Steps:
    model, batches = regression(run)
    optimizer = adam(run, model.parameters(), foreach=True)
    yield from train(run, model, batches, optimizer, run.scaler())


def loads_unfused_into_fused(run: Run) -> Steps:
    model, batches = regression(run)
    saved = save_and_load(adam(run, model.parameters()).state_dict())
    optimizer = adam(run, model.parameters(), fused=True)
    optimizer.load_state_dict(saved)
    yield from train(run, model, batches, optimizer, run.scaler())


def loads_as_it_was_saved(run: Run) -> Steps:
    model, batches = regression(run)
    saved = save_and_load(adam(run, model.parameters()).state_dict())
    optimizer = adam(run, model.parameters(), fused=saved["param_groups"][0]["fused"])
    optimizer.load_state_dict(saved)
    yield from train(run, model, batches, optimizer, run.scaler())


def one_group_unfused(run: Run) -> Steps:
    model, batches = regression(run)
    groups = [{"params": model[0].parameters(), "fused": False}, {"params": model[2].parameters()}]
    optimizer = adam(run, groups, fused=True)
    yield from train(run, model, batches, optimizer, run.scaler())


def all_groups_agree(run: Run) -> Steps:
    model, batches = regression(run)
    groups = [{"params": model[0].parameters(), "fused": False}, {"params": model[2].parameters()}]
    optimizer = adam(run, groups, fused=False)
    yield from train(run, model, batches, optimizer, run.scaler())


def trains_with_one_kernel(run: Run) -> Steps:
    model, batches = run.track(Classifier().to(run.device)), sentences(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, **KERNELS[run.variant])
    scaler = run.scaler()
    yield from train(run, model, batches, optimizer, scaler, cross_entropy)


def timed(run: Run) -> Steps:
    model, batches = timed_classifier(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, **KERNELS[run.variant])
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, optimizer, scaler, cross_entropy)


def has_the_flag(run: Run) -> str | None:
    return needs.torch_from("2.0", "AdamW's `fused`")(run) if run.variant == "adamw" else None


def has_the_kernel(run: Run) -> str | None:
    return needs.fused("Adam")(run) if run.variant == "fused" else None


def first_group_is_unfused(run: Run) -> str | None:
    """On 1.13 the unfused group steps without complaint, and the fused one needs its kernel."""
    if run.without_fp16:  # no group complains, so the fused one is reached on every release
        return has_the_flag(run) or needs.fused("Adam")(run)
    return needs.torch_from("2.0", "a run that reaches no fused kernel")(run)


REFUSED = Raises(RuntimeError, "`fused` and `foreach` cannot be `True`", "__init__")

CASE = Case(
    Scenario(
        "fused-and-foreach",
        fused_and_foreach,
        foreach_alone,
        doc="The poster's own flags.",
        cause="fused-flag-mismatch",
        fix="Pass only one of `fused=True` and `foreach=True`.",
        expect={"1.13": Raises(AssertionError, "", "_multi_tensor_adam"), "2.0": REFUSED},
        without_fp16={"1.13": CORRECT, "2.0": REFUSED},
        precisions=["fp16", "bf16", "fp32"],
        inferred=True,
        variants=KINDS,
        needs=[has_the_flag, needs.fused_flag],
    ),
    Scenario(
        "unfused-checkpoint",
        loads_unfused_into_fused,
        loads_as_it_was_saved,
        doc="To go on fused instead, set `fused` to True in the saved groups before loading them.",
        cause="fused-flag-mismatch",
        fix="Build the optimizer with the `fused` setting that the checkpoint was saved with.",
        expect={"1.13": symptoms.NO_CHECKS_BEFORE_UPDATE, **symptoms.UNFUSED_KERNEL_ASSERTS},
        without_fp16=CORRECT,
        precisions=["fp16", "bf16"],
        inferred=True,
        variants=KINDS,
        needs=[has_the_flag, needs.fused_flag],
    ),
    Scenario(
        "unfused-group",
        one_group_unfused,
        all_groups_agree,
        cause="fused-flag-mismatch",
        fix="Give the optimizer and all its parameter groups the same `fused` setting.",
        expect=symptoms.UNFUSED_KERNEL_ASSERTS,
        without_fp16=CORRECT,
        precisions=["fp16", "bf16"],
        inferred=True,
        variants=KINDS,
        needs=[first_group_is_unfused, needs.fused_flag],
    ),
    Control(
        "one-form",
        trains_with_one_kernel,
        variants=list(KERNELS),
        needs=[has_the_kernel],
        steps=16,
        precisions=["fp16", "bf16"],
    ),
    sources=['PyTorch Forums, "Assert grad_scale is None and found_inf is None"'],
    workloads=[
        Workload(
            timed,
            tiny=("one-layer transformer, width 192", 8),
            full=("12-layer transformer, width 768", 128),
            variant=kernel,
            needs=[has_the_kernel],
        )
        for kernel in KERNELS
    ],
)
