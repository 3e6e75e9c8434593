"""Causes in the dtype of a parameter, an op or a cached cast."""

from ampsuite.causes import signs
from ampsuite.causes.model import (
    ERROR,
    HINT,
    NOTICE,
    WARNING,
    WITHOUT_AUTOCAST,
    Cause,
    Clue,
    Harm,
    LogSymptom,
    Situation,
)

CAUSES = (
    Cause(
        id="fp16-params",
        family="dtypes",
        summary="Trainable parameters are stored in fp16.",
        fix=(
            "Keep the trained parameters in fp32: remove any cast to 16 bits, or call `.float()` "
            "on the model before it trains."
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
            LogSymptom(
                "apex refuses a model that is already fp16",
                ("you do not need to call .half() on your model",),
            ): 1,
            signs.BAD_LOSS: 6.1,
            signs.BAD_WEIGHTS: 2,
        },
        clues=(
            Clue("a model cast to fp16", ("model.half()", "torch_dtype=torch.float16")),
            signs.AFTER_ONE_STEP,
        ),
        unlikely_with=(signs.IN_BF16, signs.FP32_FAILS_TOO),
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
        fix=(
            "Disable the scaler with `enabled=False`, and use bf16 throughout. It has fp32's "
            "range and needs no loss scaling."
        ),
        tell_apart=(
            "The optimizer's parameters are `torch.bfloat16` and `scaler.is_enabled()` is true."
        ),
        symptoms={
            LogSymptom(
                "The unscale kernel does not take bf16",
                ("non_finite_check_and_unscale * not implemented for 'BFloat16'",),
                weight=2 * ERROR,
            ): 1,
            LogSymptom("A trainer refuses a scaler for bf16", ("does not use a scaler, found",)): 1,
        },
    ),
    Cause(
        id="fp16-without-scaler",
        family="dtypes",
        summary="Backward runs in fp16 with no enabled scaler, so small gradients become zero.",
        fix=(
            "Scale the loss with an enabled `GradScaler`, which needs fp32 weights. Or use bf16 "
            "in place of fp16."
        ),
        tell_apart=(
            "There is no scaler or `scaler.is_enabled()` is false, and many gradients that are "
            "non-zero in fp32 are exactly 0."
        ),
        symptoms={
            LogSymptom(
                "The scaler disabled itself",
                ("GradScaler is enabled, but CUDA is not available",),
                weight=WARNING // 2,
                note=(
                    "Harmless unless the run still uses fp16. From torch 2.3, "
                    '`torch.amp.GradScaler("cpu")` works without CUDA.'
                ),
            ): 1,
            signs.NO_LEARNING: 3,
            signs.WORSE_THAN_FP32: 2,
        },
        unlikely_with=(signs.IN_BF16,),
    ),
    Cause(
        id="unsafe-op",
        family="dtypes",
        summary="The code calls an op that CUDA autocast refuses, such as `binary_cross_entropy`.",
        fix=(
            "Drop the sigmoid and use `binary_cross_entropy_with_logits`. Or run the op in fp32: "
            f"{WITHOUT_AUTOCAST}."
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
            'Decorate `forward` with `torch.amp.custom_fwd(device_type="cuda")` and `backward` '
            'with `torch.amp.custom_bwd(device_type="cuda")`. If it needs fp32, also give '
            "`custom_fwd` `cast_inputs=torch.float32`."
        ),
        tell_apart=(
            "The traceback passes through an `autograd.Function` or an extension, usually during "
            "backward."
        ),
        symptoms={
            signs.MIXED_OPERANDS: 2,
            signs.TWO_16_BIT_DTYPES: 4,
            signs.WANTS_16_BITS: 3,
            signs.NAMES_TWO_DTYPES: 2,
            signs.RECOMPUTE_DIFFERS: 2,
        },
        clues=(
            # Autograd calls a user's `backward` from `apply`. The matcher hides torch's own.
            Clue(
                "a custom autograd function",
                (
                    *("user_fn * * in backward", "in apply * * in backward", "backward(ctx"),
                    "grad_output * * <exception>",
                    "super().apply * in forward * * <exception>",
                    *("ctx.saved_tensors", "autograd.Function", "custom autograd"),
                    "in decorate_fwd * in forward * * <exception>",
                ),
            ),
            # An extension asks for its pointers' type, and so never names its other operand.
            Clue(
                "a call into an extension",
                tuple(
                    f"{name} * * <exception> expected scalar type"
                    for name in ("ext_module", "_ext.", "_backend.", "_cuda.forward")
                ),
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
            signs.TWO_16_BIT_DTYPES: 3,
            signs.RECOMPUTE_DIFFERS: 1,
            signs.CACHED_CAST_IN_A_TRACE: 2,
            signs.NO_GRAPH: 3,
            signs.UNUSED_PARAMETERS: 2,
            signs.NO_LEARNING: 4,
        },
        clues=(signs.GRAPH_CUT,),
        leads_to=(Harm.NO_GRADIENT, Harm.BROKEN_ITERATION),
    ),
    Cause(
        id="dtype-mismatch",
        family="dtypes",
        summary=(
            "An op got operands of two floating dtypes, and autocast did not cast them: it was "
            "off at that line, or does not handle that op."
        ),
        fix=(
            "Cast one operand to the other's dtype at that line, as in `x.to(weight.dtype)`, or "
            "run the line under autocast if it is a product or a convolution."
        ),
        tell_apart=(
            "Print each operand's `dtype` and `torch.is_autocast_enabled()` just before the line."
        ),
        symptoms={
            signs.MIXED_OPERANDS: 1,
            signs.TWO_16_BIT_DTYPES: 1,
            signs.WANTS_16_BITS: 1,
            signs.NAMES_TWO_DTYPES: 1,
            signs.NAMES_16_BITS: 2,
            signs.CUDA_LIBRARY_REFUSES: 1,
        },
        situations={
            "assignment": Situation(
                "dtype-mismatch:indexed-assignment",
                "Autocast never casts an indexed assignment or an in-place op, and the source "
                "and the destination have different dtypes.",
                "Cast the source: `destination[index] = source.to(destination.dtype)`.",
                (Clue("an indexed assignment", ("Index put requires",)),),
            ),
            "left-autocast": Situation(
                "dtype-mismatch:left-autocast",
                "A 16-bit result of autocast meets fp32 where autocast is off.",
                "Move that line into the autocast region, or call `.float()` on the result.",
            ),
            "buffer": Situation(
                "dtype-mismatch:fp32-cache",
                "A buffer, a cache or a new tensor stayed fp32 while the rest went to 16 bits.",
                "Make it with the dtype of what it meets, as in `dtype=x.dtype`, or register it "
                "as a buffer so that `.to(dtype)` converts it.",
            ),
            "cast-model": Situation(
                "dtype-mismatch:cast-encoder",
                "Some weights were cast or loaded in 16 bits, and what they meet was not.",
                "Cast the input to the weights' dtype where the two meet, or run both under "
                "autocast.",
            ),
        },
    ),
    Cause(
        id="no-16-bit-kernel",
        family="dtypes",
        summary="An op or a library has no implementation for this 16-bit dtype on this device.",
        fix=(
            "Run the op in fp32: call `.float()` on its inputs, and turn autocast off around it "
            "if it is on there."
        ),
        tell_apart="The same call works on `.float()` inputs. All of its operands agree in dtype.",
        symptoms={
            signs.NO_KERNEL: 1,
            signs.NAMES_16_BITS: 1,
            LogSymptom(
                "An fp16 pipeline is on the CPU",
                ("<fp16> cannot run with `cpu` device",),
                weight=WARNING,
                note="Move it to a GPU, or load it in fp32.",
            ): 1,
        },
        situations={
            "numpy": Situation(
                "no-16-bit-kernel:numpy",
                "NumPy has no bf16, so a bf16 tensor cannot become an array.",
                "Call `.float()` before `.numpy()`.",
                (Clue("NumPy", ("Got unsupported ScalarType",)),),
            ),
        },
    ),
    Cause(
        id="compiled-backward-autocast",
        family="dtypes",
        summary=(
            "`torch.compile` traces the backward pass under the autocast state of the call, so "
            "gradients that eager mode computes in fp32 are computed in 16 bits."
        ),
        fix=(
            "Open the autocast region inside the compiled function, or leave the fp32 block out "
            "of the compiled code with `torch.compiler.disable`."
        ),
        tell_apart=(
            "The loss is finite, the gradients are right without `torch.compile`, and the model "
            "has an `autocast(enabled=False)` block."
        ),
        symptoms={
            signs.OVERFLOW_WHEN_COMPILED: 1,
            signs.NAN_WHEN_COMPILED: 2,
            signs.MIXED_OPERANDS: 3,
        },
        clues=(signs.COMPILED_BACKWARD,),
        harm=Harm.BLOW_UP,
    ),
    Cause(
        id="autocast-not-applied",
        family="dtypes",
        summary=(
            "Autocast is asked for, but the model runs in fp32: outside the region, on another "
            "device type, or in another thread."
        ),
        fix=(
            "Put the forward pass inside a `with torch.autocast(...)` block, for the device type "
            "that the model is on, in the thread that runs it."
        ),
        tell_apart="The output of a `Linear` or a convolution has `dtype` `torch.float32`.",
        symptoms={
            LogSymptom(
                "Autocast turned itself off",
                ("User provided device_type of 'cuda', but CUDA is not available",),
                weight=NOTICE,
                note="Harmless if the run is meant to be fp32 on the CPU.",
            ): 1,
            LogSymptom(
                "Autocast seems to do nothing",
                ("<amp> * has no effect", "<amp> * still <fp32>", "<amp> * still in <fp32>"),
                weight=HINT,
                note="Weights and most losses stay fp32 under autocast, by design.",
            ): 1,
            signs.WANTS_16_BITS: 2,
            signs.NOT_FASTER: 3,
            signs.MORE_MEMORY: 2,
        },
        mild=True,
    ),
)
