"""Causes in the dtype of a parameter, an op or a cached cast."""

from ampsuite.causes import shared
from ampsuite.causes.model import WARNING, Cause, Clue, Harm, LogSymptom

CAUSES = (
    Cause(
        id="fp16-params",
        family="dtypes",
        summary="Trainable parameters are stored in fp16.",
        fix=(
            "Keep trainable parameters in fp32 and let autocast do the casting: drop `.half()`, "
            "or upcast them after loading."
        ),
        tell_apart=(
            "`{p.dtype for g in optimizer.param_groups for p in g['params']}` holds "
            "`torch.float16`."
        ),
        symptoms={
            LogSymptom(
                "Attempting to unscale FP16 gradients",
                ("Attempting to unscale FP16", "unscale FP16 gradients"),
            ): 1,
            shared.MIXED_OPERANDS: 2,
            shared.NO_FP16_KERNEL: 1,
        },
        clues=(
            shared.ADAPTERS,
            Clue("a model cast to fp16", ("model.half()", "torch_dtype=torch.float16")),
        ),
        leads_to=(
            Harm.BROKEN_ITERATION,
            Harm.BLOW_UP,
            Harm.AFTERMATH,
            "fp16-without-scaler",
            "underflow",
        ),
    ),
    Cause(
        id="bf16-with-scaler",
        family="dtypes",
        summary=(
            "A gradient scaler is used on bf16 parameters, which CUDA's unscale kernel refuses."
        ),
        fix="Disable the scaler: bf16 has fp32's range and needs no loss scaling.",
        tell_apart=(
            "The optimizer's parameters are `torch.bfloat16` and `scaler.is_enabled()` is true."
        ),
        symptoms={
            LogSymptom(
                "The unscale kernel has no bf16 form",
                ("non_finite_check_and_unscale * not implemented for 'BFloat16'",),
            ): 1
        },
    ),
    Cause(
        id="fp16-without-scaler",
        family="dtypes",
        summary="Backward runs in fp16 with no enabled scaler, so small gradients become zero.",
        fix="Use an enabled `GradScaler`, or autocast to bf16.",
        tell_apart=(
            "There is no scaler or `scaler.is_enabled()` is false, and many gradients that are "
            "non-zero in fp32 are exactly 0."
        ),
        symptoms={
            LogSymptom(
                "The scaler disabled itself",
                ("GradScaler is enabled, but CUDA is not available",),
                weight=WARNING,
                note=(
                    "Harmless unless the run still uses fp16. From torch 2.3, "
                    '`torch.amp.GradScaler("cpu")` works without CUDA.'
                ),
            ): 1,
            shared.NO_LEARNING: 3,
        },
    ),
    Cause(
        id="unsafe-op",
        family="dtypes",
        summary="The code calls an op that CUDA autocast refuses, such as `binary_cross_entropy`.",
        fix=(
            "Drop the sigmoid and use `binary_cross_entropy_with_logits`, or run the op on fp32 "
            "inputs with autocast off."
        ),
        tell_apart="The message names the op. CPU autocast accepts the same code.",
        symptoms={LogSymptom("An op is unsafe to autocast", ("unsafe to autocast",)): 1},
        proven_by=r"unsafe to autocast",
    ),
    Cause(
        id="custom-function-dtype",
        family="dtypes",
        summary=(
            "A custom autograd function or a hand-written recompute runs without the forward "
            "pass's autocast state."
        ),
        fix=(
            "Decorate `forward` and `backward` with `torch.amp.custom_fwd` and `custom_bwd`, and "
            "restore autocast around a recompute."
        ),
        tell_apart=(
            "The traceback passes through an `autograd.Function` or an extension, usually during "
            "backward."
        ),
        symptoms={shared.MIXED_OPERANDS: 1, shared.RECOMPUTE_DIFFERS: 1},
        clues=(
            Clue(
                "a custom autograd function",
                ("autograd.Function", "ctx.saved_tensors", "user_fn", "custom_fwd"),
            ),
        ),
    ),
    Cause(
        id="stale-autocast-cache",
        family="dtypes",
        summary=(
            "Autocast reuses a cached cast of a weight after an optimizer step or a `no_grad` "
            "block."
        ),
        fix="Leave the autocast region after each forward pass, or pass `cache_enabled=False`.",
        tell_apart=(
            "One autocast region spans several forward passes, and `cache_enabled=False` makes "
            "the symptom go."
        ),
        symptoms={
            shared.MIXED_OPERANDS: 5,
            LogSymptom(
                "Two 16-bit dtypes met in one op",
                ("dtype, but got Half and BFloat16", "dtype, but got BFloat16 and Half"),
                cases=("nested-autocast-dtypes",),
            ): 1,
            shared.RECOMPUTE_DIFFERS: 2,
            shared.NO_GRAPH: 3,
            shared.UNUSED_PARAMETERS: 2,
            shared.NO_LEARNING: 4,
        },
        clues=(shared.GRAPH_CUT,),
        leads_to=(Harm.NO_GRADIENT, Harm.BROKEN_ITERATION),
    ),
)
