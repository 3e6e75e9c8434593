"""Causes in what the scaler and the optimizer remember."""

from ampsuite.causes import shared
from ampsuite.causes.model import HINT, Cause, Harm, LogSymptom

CAUSES = (
    Cause(
        id="scaler-state-lost",
        family="state",
        summary=(
            "Training goes on with a new scaler, which has forgotten the scale that the run had "
            "settled on."
        ),
        fix=(
            "Make one scaler for the whole run, and save and load its `state_dict()` with the "
            "checkpoint."
        ),
        tell_apart=(
            "The scale jumps back to its initial value, and steps are skipped, after each resume "
            "or epoch."
        ),
        symptoms={
            shared.NO_SCALE_AT_STEP: 3,
            LogSymptom(
                "_growth_tracker initialized before _scale",
                ("_growth_tracker initialized before _scale",),
            ): 1,
            LogSymptom(
                "torch.load refuses a pickled scaler",
                ("Unsupported global * grad_scaler.GradScaler",),
                cases=("pickled-scaler-refused",),
                note="The checkpoint holds the scaler object. Save `scaler.state_dict()` instead.",
            ): 1,
        },
        clues=(shared.RESUMING,),
        leads_to=(Harm.AFTERMATH,),
    ),
    Cause(
        id="empty-scaler-state",
        family="state",
        summary="The checkpoint holds the empty state of a scaler that was disabled.",
        fix="Load the scaler's state only if it is not empty.",
        tell_apart="The checkpoint's scaler entry is `{}`, from a run without fp16.",
        symptoms={
            LogSymptom(
                "The scaler's saved state is empty",
                ("The source state dict is empty", "saved from a disabled instance of GradScaler"),
            ): 1
        },
        leads_to=("scaler-state-lost",),
    ),
    Cause(
        id="fused-flag-mismatch",
        family="state",
        summary=(
            "A fused optimizer tells the scaler that it unscales by itself, but one of its groups "
            "runs an unfused kernel."
        ),
        fix=(
            "Give every group the same `fused` value, set it again after `load_state_dict`, and "
            "do not combine it with `foreach=True`."
        ),
        tell_apart=(
            "The optimizer was built with `fused=True`, and some `group['fused']` is not true or "
            "`group['foreach']` is."
        ),
        symptoms={
            shared.NO_CHECKS_AT_UPDATE: 3,
            LogSymptom(
                "An unfused kernel was handed the scaler's tensors",
                (
                    "grad_scale is None and found_inf is None",
                    "Expected grad_scale and found_inf to be None",
                    # How a record tells the same assertion, which up to torch 2.9 has no text.
                    *(
                        f"AssertionError: (no text) in _{kind}_tensor"
                        for kind in ("single", "multi")
                    ),
                ),
                cases=("fused-adam",),
            ): 1,
            LogSymptom(
                "fused and foreach are both set",
                ("`fused` and `foreach` cannot be `True` together",),
                cases=("fused-adam",),
            ): 1,
        },
        clues=(shared.FUSED_OPTIMIZER,),
        proven_by=r"fused.*foreach|foreach.*fused",
        leads_to=(Harm.BROKEN_ITERATION,),
    ),
    Cause(
        id="fused-momentum-uninitialised",
        family="state",
        summary=(
            "The scaler skipped fused SGD's first step, which left its momentum buffer holding "
            "arbitrary memory."
        ),
        fix="Use `fused=False`, or set each `momentum_buffer` to zeros before the first step.",
        tell_apart=(
            "It takes fused SGD with momentum and an overflow on the very first step; the unfused "
            "optimizer trains."
        ),
        symptoms={shared.BAD_LOSS: 9},
        clues=(shared.FUSED_OPTIMIZER,),
        leads_to=(Harm.BLOW_UP, Harm.AFTERMATH),
    ),
    Cause(
        id="ranks-disagree",
        family="state",
        summary="Processes hold different loss scales, or skip different steps.",
        fix=(
            "Share the overflow decision and the scale among ranks, as `ShardedGradScaler` does, "
            "and restore the scaler on every rank."
        ),
        tell_apart=(
            "`scaler.get_scale()` differs between ranks on the same step; one process alone "
            "trains well."
        ),
        symptoms={
            LogSymptom(
                "A rank waited for another until it timed out",
                ("Watchdog caught collective operation timeout",),
                weight=HINT,
                note="Most such time-outs have nothing to do with mixed precision.",
            ): 1
        },
        harm=Harm.AFTERMATH,
    ),
)
