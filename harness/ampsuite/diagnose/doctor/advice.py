"""Words each fix for the script at hand, so that it works when followed to the letter.

A cause's general fix is written for a plain loop with autocast and a `GradScaler`. A script that
lacks one of those, or leaves them to a framework, gets one of the texts here. A check that knows
more about the line passes its own `remedy`, which takes precedence.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ampsuite.causes.model import WITHOUT_AUTOCAST
from ampsuite.diagnose.doctor.diagnosis import Finding


@dataclass
class Setup:
    """How the script goes about mixed precision."""

    framework: str = ""  # a key of `_FRAMEWORKS`, if one owns the scaler and the backward pass
    framework_casts_weights: bool = False  # as Lightning's "16-true" does
    has_scaler: bool = False
    autocast_device: str = ""  # empty while autocast has never been on


class _Framework(NamedTuple):
    """How to ask a framework for what a plain loop does with its scaler."""

    fp16: str
    bf16: str
    backward: str
    clip: str
    step: str
    resume: str


_LIGHTNING_PRECISIONS = ('`precision="16-mixed"`', '`precision="bf16-mixed"`')
_FRAMEWORKS = {
    "Accelerate": _Framework(
        '`mixed_precision="fp16"`',
        '`mixed_precision="bf16"`',
        backward="Call `accelerator.backward(loss)` for every loss.",
        clip="Clip with `accelerator.clip_grad_norm_` or `accelerator.clip_grad_value_`, which "
        "unscale first, under `if accelerator.sync_gradients:`.",
        step="Pass the optimizer to `accelerator.prepare`, and step the one that it returns.",
        resume="Save with `accelerator.save_state`, and resume with `accelerator.load_state`.",
    ),
    "Lightning": _Framework(
        *_LIGHTNING_PRECISIONS,
        backward="Add this loss to the one that `training_step` returns; under manual "
        "optimization, call `self.manual_backward(loss)`.",
        clip="Clip in the module's `on_before_optimizer_step` hook. Lightning has unscaled the "
        "gradients by then, unless the optimizer is fused.",
        step="Return the optimizer from `configure_optimizers`; under manual optimization, step "
        "the one that `self.optimizers()` returns.",
        resume="Resume with `trainer.fit(..., ckpt_path=...)`, which restores the loss scale too.",
    ),
    "Fabric": _Framework(
        *_LIGHTNING_PRECISIONS,
        backward="Call `fabric.backward(loss)` for every loss.",
        clip="Clip with `fabric.clip_gradients`, which unscales first, just before the step.",
        step="Pass the optimizer to `fabric.setup`, and step the one that it returns.",
        resume="Add `fabric.strategy.precision` to the state that you save and load.",
    ),
    "Trainer": _Framework(
        "`fp16=True`",
        "`bf16=True`",
        backward="Add this loss to the one that `compute_loss` returns, and remove this call.",
        clip="Leave clipping to the Trainer: set `max_grad_norm` in `TrainingArguments`, and "
        "remove your own.",
        step="Remove this step, and give its parameters to the Trainer's own optimizer.",
        resume="Resume with `trainer.train(resume_from_checkpoint=...)`.",
    ),
}

_OWN_BACKWARD_PASS = "Remove the second step, or give it its own forward and backward pass."
_NO_UPDATE = "The framework updates the loss scale after each step, so do not update it yourself."
_UNDER_A_FRAMEWORK = {
    "clip-before-unscale": "{clip}",
    "loss-not-scaled": "{backward}",
    "scaler-bypassed": "{step}",
    "scaler-state-lost": "{resume}",
    "double-unscale": "Do not unscale by hand, and clip at most once a step. {clip}",
    "double-step": _OWN_BACKWARD_PASS,
    "update-without-step": _NO_UPDATE,
    "update-mid-accumulation": f"{_NO_UPDATE} Step all optimizers after the last micro-batch.",
    "missing-update": "Call the optimizer's `step()` on every path that has clipped or unscaled. "
    "The framework itself skips a step whose gradients are not finite.",
    # Only reported under Accelerate. The others step the scheduler, or hide the scale.
    "scheduler-on-skipped-step": "Pass the scheduler to `accelerator.prepare`, and step the one "
    "that it returns.",
    "fp16-without-scaler": "Leave the casting to the framework: keep the weights in fp32 and set "
    "{fp16}, which also scales the loss, or {bf16}.",
    "bf16-with-scaler": "Set {bf16} in place of fp16. bf16 needs no loss scaling.",
    "closure-unsupported": "Set {bf16} in place of fp16. bf16 needs no loss scaling.",
}
_WITHOUT_A_SCALER = {"double-step": _OWN_BACKWARD_PASS}
_WITHOUT_AUTOCAST = {
    "forward-overflow": "Run the operation that overflows in fp32, with any that take its result "
    "while it is that large: call `.float()` on their inputs and weights. Or use bf16 in place of "
    "fp16.",
    "no-16-bit-kernel": "Give it fp32: call `.float()` on the tensors that it is given.",
    "underflow": "Compute that quantity in fp32, by calling `.float()` on its inputs. An epsilon "
    "of at least 1e-4 also survives fp16.",
}


def fix_for(finding: Finding, setup: Setup) -> str:
    """The text to print after "Fix:"."""
    fix = finding.remedy or _variant(finding, setup) or finding.advice.fix
    # The catalogue's texts are written for CUDA.
    return fix.replace('"cuda"', f'"{setup.autocast_device or "cuda"}"')


def _variant(finding: Finding, setup: Setup) -> str | None:
    cause = finding.cause
    if setup.framework and cause in _UNDER_A_FRAMEWORK:
        return _UNDER_A_FRAMEWORK[cause].format(**_FRAMEWORKS[setup.framework]._asdict())
    if cause == "fp16-params" or finding.situation == "updates":
        return _for_16_bit_weights(finding, setup)
    if not setup.has_scaler and cause in _WITHOUT_A_SCALER:
        return _WITHOUT_A_SCALER[cause]
    if not setup.autocast_device and finding.situation in ("", "inference"):
        return _WITHOUT_AUTOCAST.get(cause)
    return None


def _for_16_bit_weights(finding: Finding, setup: Setup) -> str | None:
    """fp32 weights are half of the fix. Something must still cast, and for fp16, scale the loss."""
    is_fp16 = finding.cause == "fp16-params"
    if framework := _FRAMEWORKS.get(setup.framework):
        setting = framework.fp16 if is_fp16 else framework.bf16
        if setup.framework_casts_weights:
            return f"Set {setting}, which keeps the weights in fp32."
        return None if setup.autocast_device else f"{finding.advice.fix} Also set {setting}."
    missing = [] if setup.autocast_device else ["run the forward pass under autocast"]
    missing += ["scale the loss with a `GradScaler`"] * (is_fp16 and not setup.has_scaler)
    return f"{finding.advice.fix} Also {', and '.join(missing)}." if missing else None


def in_fp32(what: str, under_autocast: bool) -> str:
    """Advice to compute something in fp32. Under autocast, `.float()` alone does not do that."""
    how = WITHOUT_AUTOCAST if under_autocast else "call `.float()` on its inputs"
    return f"Compute {what} in fp32: {how}."
