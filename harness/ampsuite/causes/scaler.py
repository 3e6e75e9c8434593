"""Causes around the gradient scaler: no gradient to step with, calls out of order, lost state."""

from ampsuite.causes import signs
from ampsuite.causes.model import HINT, WARNING, Cause, Clue, Harm, LogSymptom

CAUSES = (
    Cause(
        id="optimizer-params-replaced",
        family="gradients",
        summary=(
            "The optimizer still points at parameters that the model has since swapped for new "
            "ones."
        ),
        fix=(
            "Build the optimizer from the model that trains, after the last line that replaces "
            "that model or any of its parameters. Or copy new values into the existing "
            "parameters."
        ),
        tell_apart=(
            "After backward the model's parameters have a `.grad` and the optimizer's do not: "
            "`{id(p) for p in model.parameters()}` lacks some of those in "
            "`optimizer.param_groups`."
        ),
        symptoms={signs.NO_CHECKS_AT_STEP: 1, signs.NO_LEARNING: 2},
        clues=(signs.RESUMING,),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="params-frozen",
        family="gradients",
        summary="Every parameter in the optimizer has `requires_grad=False`.",
        fix=(
            "Unfreeze what should train, or do not step this optimizer while its parameters are "
            "frozen."
        ),
        tell_apart=(
            "`any(p.requires_grad for g in optimizer.param_groups for p in g['params'])` is false."
        ),
        symptoms={signs.NO_CHECKS_AT_STEP: 3, signs.NO_GRAPH: 2, signs.UNUSED_PARAMETERS: 3},
        clues=(
            signs.ADAPTERS,
            Clue(
                "that nothing is trainable",
                ("trainable params: 0", "0 Trainable params", "trainable parameters: 0"),
            ),
        ),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="graph-detached",
        family="gradients",
        summary="No autograd path leads from the loss to the optimizer's parameters.",
        fix=(
            "Compute the loss from the parameters with differentiable torch operations, with grad "
            "mode on all the way."
        ),
        tell_apart=(
            "The parameters are the model's and require grad, yet `torch.autograd.grad(loss, "
            "params, allow_unused=True)` gives only `None`, or `loss.grad_fn` is `None`."
        ),
        symptoms={signs.NO_CHECKS_AT_STEP: 2, signs.NO_GRAPH: 1, signs.UNUSED_PARAMETERS: 1},
        clues=(
            Clue(
                "an inner loop or a hand-made gradient",
                (
                    "create_graph=True",
                    "autograd.grad",
                    "inner_step",
                    "inner loop",
                    "MAML",
                    "meta-learning",
                ),
                cases=("meta-learning",),
            ),
            signs.GRAPH_CUT,
        ),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="step-without-backward",
        family="gradients",
        summary="The optimizer is stepped in an iteration in which no backward pass ran for it.",
        fix=(
            "Step the optimizer only after a backward pass that feeds it, and under the same "
            "condition."
        ),
        tell_apart=(
            "It fails on some iterations only, or for one of several optimizers, and on those "
            "`backward()` was skipped."
        ),
        symptoms={signs.NO_CHECKS_AT_STEP: 4, signs.NO_SCALE_AT_STEP: 2},
        clues=(signs.SEVERAL_OPTIMIZERS, signs.SKIPPED_BATCH),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="grads-cleared-before-step",
        family="gradients",
        summary="`zero_grad()` runs between backward and the step, and throws the gradients away.",
        fix=(
            "Clear the gradients once a step: after the optimizer's step, or before the first "
            "backward pass that feeds it."
        ),
        tell_apart=(
            "The optimizer's parameters have a `.grad` right after backward, and `None` or zeros "
            "just before `scaler.step`."
        ),
        symptoms={signs.NO_CHECKS_AT_STEP: 5},
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="update-without-step",
        family="scaler-calls",
        summary=(
            "`scaler.update()` is called with no `scaler.step()` or `unscale_()` since the last "
            "update."
        ),
        fix="Call `update()` exactly once, after `scaler.step()` and under the same condition.",
        tell_apart=(
            "Count the calls: on the failing iteration the step was skipped by a condition, or "
            "`update()` ran twice."
        ),
        symptoms={signs.NO_CHECKS_AT_UPDATE: 1, signs.NO_SCALE_AT_UPDATE: 1},
        clues=(signs.ACCUMULATION, signs.SKIPPED_BATCH),
        harm=Harm.BROKEN_ITERATION,
    ),
    Cause(
        id="missing-update",
        family="scaler-calls",
        summary="A new iteration begins although the last one never reached `scaler.update()`.",
        fix=(
            "Call `scaler.update()` on every path that has called `unscale_()` or `step()`, the "
            "one that skips a bad batch too."
        ),
        tell_apart=(
            "The gradients were cleared between the two calls and no `update()` ran: the loop "
            "lacks it, or a `continue` or a caught exception skipped it."
        ),
        symptoms={
            signs.ALREADY_UNSCALED: 2,
            signs.ALREADY_STEPPED: 1,
            signs.UNSCALE_AFTER_STEP: 1,
        },
        clues=(signs.SKIPPED_BATCH,),
        harm=Harm.BROKEN_ITERATION,
    ),
    Cause(
        id="double-unscale",
        family="scaler-calls",
        summary="`unscale_()` is applied twice to the same gradients.",
        fix="Unscale once for each optimizer step, after the last micro-batch's backward pass.",
        tell_apart=(
            "No `zero_grad()` lies between the two calls: `unscale_()` sits in the accumulation "
            "loop, or a framework calls it as well."
        ),
        symptoms={signs.ALREADY_UNSCALED: 1},
        clues=(signs.ACCUMULATION,),
        harm=Harm.BROKEN_ITERATION,
    ),
    Cause(
        id="update-mid-accumulation",
        family="scaler-calls",
        summary="The scale changes while gradients are still accumulating, so they mix two scales.",
        fix="Call `scaler.update()` only after the step that ends the accumulation.",
        tell_apart="`scaler.get_scale()` differs between two backward passes that feed one step.",
        symptoms={signs.NO_LEARNING: 7},
        clues=(signs.ACCUMULATION,),
        harm=Harm.BROKEN_ITERATION,
    ),
    Cause(
        id="double-step",
        family="scaler-calls",
        summary="One optimizer is stepped twice between two calls of `scaler.update()`.",
        fix=(
            "Remove the second step, or give each step its own forward pass, backward pass and "
            "`scaler.update()`."
        ),
        tell_apart=(
            "Both `scaler.step(optimizer)` calls are in one iteration, as in a two-step optimizer "
            "or a critic loop."
        ),
        symptoms={signs.ALREADY_STEPPED: 2, signs.UNSCALE_AFTER_STEP: 2},
        clues=(signs.SEVERAL_OPTIMIZERS,),
        harm=Harm.BROKEN_ITERATION,
    ),
    Cause(
        id="loss-not-scaled",
        family="scaler-calls",
        summary=(
            "Backward runs on the plain loss, and the scaler then divides gradients that it never "
            "multiplied."
        ),
        fix="Call `scaler.scale(loss).backward()` for every loss.",
        tell_apart=(
            "The loop has a bare `loss.backward()`; after `unscale_()` the gradients are smaller "
            "than in fp32 by the scale."
        ),
        symptoms={signs.NO_SCALE_AT_STEP: 1, signs.NO_SCALE_AT_UPDATE: 2, signs.NO_LEARNING: 5},
        leads_to=("fp16-without-scaler", "underflow"),
    ),
    Cause(
        id="scaler-bypassed",
        family="scaler-calls",
        summary="Gradients that are still scaled are applied by `optimizer.step()` or by hand.",
        fix=(
            "Step with `scaler.step(optimizer)`, which unscales the gradients and skips an "
            "overflowed step."
        ),
        tell_apart=(
            "The loop scales its loss but never calls `scaler.step`; with SGD, the first update "
            "is too large by the scale."
        ),
        symptoms={signs.NO_CHECKS_AT_UPDATE: 2, signs.BAD_LOSS: 8, signs.BAD_WEIGHTS: 3},
        clues=(signs.AFTER_ONE_STEP,),
        leads_to=(Harm.BROKEN_ITERATION, Harm.BAD_VALUE, Harm.BLOW_UP, Harm.AFTERMATH),
    ),
    Cause(
        id="grads-not-cleared",
        family="scaler-calls",
        summary="New scaled gradients are added to old ones that were already applied.",
        fix="Call `optimizer.zero_grad()` after every step, skipped steps included.",
        tell_apart=(
            "`.grad` is non-zero before an iteration's first backward pass; after one overflow, "
            "every later step is skipped."
        ),
        symptoms={signs.COLLAPSED_SCALE: 6, signs.BAD_GRADIENT: 4},
        harm=Harm.BROKEN_ITERATION,
    ),
    Cause(
        id="clip-before-unscale",
        family="scaler-calls",
        summary="Gradients are clipped while still scaled, which shrinks them to almost nothing.",
        fix="Call `scaler.unscale_(optimizer)` before clipping.",
        tell_apart=(
            "The norm that `clip_grad_norm_` returns is about `scaler.get_scale()` times the fp32 "
            "norm, and training recovers without the clip."
        ),
        symptoms={signs.UNSCALE_AFTER_STEP: 3, signs.NO_LEARNING: 1, signs.WORSE_THAN_FP32: 5},
        clues=(Clue("gradient clipping", ("clip_grad_norm_", "clip_grad_value_")),),
    ),
    Cause(
        id="scheduler-on-skipped-step",
        family="scaler-calls",
        summary="The learning-rate schedule advances on a step that the scaler skipped.",
        fix=(
            "Step the scheduler only if `scaler.get_scale()` did not fall across `scaler.update()`."
        ),
        tell_apart=(
            "The calls are in the right order, the warning is absent in fp32, and the scale fell "
            "on that iteration."
        ),
        symptoms={
            LogSymptom(
                "The scheduler stepped before the optimizer",
                ("Detected call of `lr_scheduler.step()` before",),
                weight=WARNING // 2,  # a NaN loss brings it about, and must outrank it
                note="Under a scaler this appears even when the calls are in the right order.",
            ): 1
        },
        harm=Harm.AFTERMATH,
        mild=True,
    ),
    Cause(
        id="closure-unsupported",
        family="scaler-calls",
        summary=(
            "An optimizer that needs a closure, such as L-BFGS, is used with an enabled scaler."
        ),
        fix=(
            "Use bf16 or fp32 without a scaler, or compute the loss outside the closure if the "
            "optimizer allows it."
        ),
        tell_apart="`scaler.step` is given a `closure`, by your code or by a framework.",
        symptoms={
            LogSymptom(
                "Closure use is not supported with a scaler",
                (
                    "Closure use is not currently supported",
                    "AMP and the LBFGS optimizer are not compatible",
                ),
            ): 1
        },
        proven_by=r"LBFGS.*AMP|AMP.*LBFGS",
        leads_to=(Harm.BROKEN_ITERATION,),
    ),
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
            signs.NO_SCALE_AT_STEP: 3,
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
        clues=(signs.RESUMING,),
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
            signs.NO_CHECKS_AT_UPDATE: 3,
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
        clues=(signs.FUSED_OPTIMIZER,),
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
        symptoms={signs.BAD_LOSS: 9},
        clues=(signs.FUSED_OPTIMIZER,),
        leads_to=(Harm.BLOW_UP, Harm.AFTERMATH),
    ),
    Cause(
        id="ranks-disagree",
        family="state",
        summary="Processes hold different loss scales, or skip different steps.",
        fix=(
            "Use FSDP's `ShardedGradScaler`, which shares the overflow decision among ranks. "
            "Restore its state on every rank, and give every rank the same number of steps."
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
