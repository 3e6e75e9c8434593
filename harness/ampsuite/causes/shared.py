"""Symptoms and clues that several causes have. Each cause's entry says which are its own."""

from ampsuite.causes.model import HINT, WARNING, Clue, LogSymptom

SIXTEEN_BITS = ("Half", "BFloat16")
_MISMATCHES = (
    "expected scalar type {} but found",
    "expected scalar type Float but found {}",
    "have the same dtype * {}",
    "Found dtype {} but expected",
    "Found dtype Float but expected {}",
    "Input type * {} * should be the same",
    "Input type * {}Tensor * should be the same",
    "type * {}) should be the same",
    "type * {}Tensor) should be the same",
    "expected dtype * but got dtype * {}",
    "source and destination dtypes match * {}",
)
_LOSS_WORDINGS = (
    *("loss {}", "loss is {}", "loss was {}", "loss became {}", "loss becomes {}"),
    *("loss goes to {}", "loss turns {}", "loss: tensor({}", "loss value {}", "loss is always {}"),
)

NO_CHECKS_AT_STEP = LogSymptom(
    "No inf checks were recorded for this optimizer",
    ("No inf checks were recorded for this", "inf checks * for this optimizer"),
    cases=("resume-from-checkpoint", "meta-learning"),
    note=(
        "None of the optimizer's parameters has a gradient. Turning the scaler off hides "
        "the message, and those weights still do not move."
    ),
)
NO_CHECKS_AT_UPDATE = LogSymptom(
    "No inf checks were recorded prior to update",
    ("No inf checks were recorded prior", "inf checks * prior to update"),
    cases=("spectrogram-vit",),
    note="A loss of zero does not raise this by itself.",
)
ALREADY_UNSCALED = LogSymptom(
    "unscale_() has already been called", ("unscale_() has already been called",)
)
ALREADY_STEPPED = LogSymptom("step() has already been called", ("step() has already been called",))
UNSCALE_AFTER_STEP = LogSymptom(
    "unscale_() is being called after step()", ("unscale_() is being called after step()",)
)
NO_SCALE_AT_STEP = LogSymptom(
    "The scaler was stepped before it had scaled any loss",
    (
        "Attempted step but _scale is None",
        "Attempted unscale_ but _scale is None",
        "Attempted * but _growth_tracker is None",
        "Attempted _check_inf_per_device but _scale is None",
        "_scale is None in unscale_",
    ),
)
NO_SCALE_AT_UPDATE = LogSymptom(
    "The scaler was updated before it had scaled any loss", ("Attempted update but _scale is None",)
)
MIXED_OPERANDS = LogSymptom(
    "An op got both 16-bit and 32-bit operands",
    (
        *(text.format(dtype) for text in _MISMATCHES for dtype in SIXTEEN_BITS),
        "Unexpected floating ScalarType in at::autocast",
        "mixed dtype (CPU)",
    ),
    cases=("custom-function-dtype", "recompute-without-autocast", "encoder-fast-path"),
    note=(
        "It also appears when a 16-bit result is used after the autocast region has ended: "
        "call `.float()` on it."
    ),
)
RECOMPUTE_DIFFERS = LogSymptom(
    "A recomputed forward pass differs from the first",
    (
        "Recomputed values for the following tensors have different metadata",
        "_to_copy.default * encountered during backward",
    ),
    weight=WARNING,
)
NO_GRAPH = LogSymptom(
    "The loss has no autograd graph",
    ("does not require grad and does not have a grad_fn",),
    cases=("no-grad-poisons-cache",),
)
UNUSED_PARAMETERS = LogSymptom(
    "Some parameters took no part in the loss",
    (
        "parameters that were not used in producing",
        "Expected to have finished reduction in the prior iteration",
        "appears to not have been used in the graph",
        "None of the inputs have requires_grad=True",
    ),
    weight=WARNING,
    note="If it happens in fp32 too, mixed precision is not the cause.",
)
NO_FP16_KERNEL = LogSymptom(
    "An op has no fp16 kernel on this device",
    ("not implemented for 'Half'",),
    weight=WARNING,
    note="Most often a `.half()` model on the CPU, under an older torch.",
)
AUTOCAST_REFUSES_DTYPE = LogSymptom(
    "Autocast does not support this dtype here",
    ("autocast, but the target dtype is not supported", "AutocastCPU only support"),
    cases=("disabled-autocast-checks-dtype",),
    weight=WARNING,
    note="After the warning, the region runs in fp32. CPU autocast has fp16 from torch 2.2.",
)
COLLAPSED_SCALE = LogSymptom(
    "The loss scale collapsed",
    (
        "Minimum loss scale reached",
        "loss scale already at minimum",
        "loss scale below",
        "loss scale to 0",
        "loss scale to tiny",
        "grad_scale is too small",
        "Attempted loss scale: 1, reducing",
    ),
    cases=("k80-wav2vec2",),
    note=(
        "The scale falls because the gradients are non-finite at every scale. "
        "Look for what made them so."
    ),
)
BAD_LOSS = LogSymptom(
    "The loss is NaN or infinite",
    (
        *(text.format(value) for text in _LOSS_WORDINGS for value in ("nan", "inf")),
        *("NaN loss", "non-finite loss", "infinite loss", "loss is not finite"),
        *("loss is infinite", "loss became infinite", "loss is non-finite", "loss Infinity"),
        *(f"loss_{part} nan" for part in ("train", "val", "total", "avg", "cls", "d", "g")),
        *("contain Inf/NaN", "Input contains NaN", "constraint * but found invalid values"),
        "NaN or Inf found in input tensor",
        "Detected inf/nan during batch_number",
        "probability tensor contains either `inf`, `nan`",
    ),
    cases=("k80-wav2vec2",),
    weight=WARNING,
)
BAD_GRADIENT = LogSymptom(
    "A gradient is NaN or infinite",
    (
        "returned nan values in its",
        "is non-finite, so it cannot be clipped",
        "gradients are Nan/Inf",
        *(
            f"{name} {value}"
            for name in ("grad_norm", "gradNorm", "gnorm")
            for value in ("nan", "inf")
        ),
        *("NaN gradient", "NaN gradients", "gradients are NaN", "gradient is NaN"),
    ),
    weight=HINT,
    note=(
        "Under a scaler an occasional non-finite gradient is healthy: that step is skipped. "
        "Anomaly mode and `error_if_nonfinite` stop on those too."
    ),
)
NO_LEARNING = LogSymptom(
    "The model does not learn",
    (
        *(f"loss {text}" for text in ("not decreasing", "is not decreasing", "stays flat")),
        *(f"loss {verb} decrease" for verb in ("does not", "doesn't")),
        *(f"weights {text}" for text in ("not updating", "are not updated", "do not change")),
        *("does not converge", "doesn't converge", "not converging"),
    ),
    weight=HINT,
    note="If the same run stalls in fp32, mixed precision is not the cause.",
)

RESUMING = Clue(
    "resuming from a checkpoint",
    ("resume", "resumed", "resuming", "load_state_dict", "loaded checkpoint", "assign=True"),
    cases=("resume-from-checkpoint",),
)
GRAPH_CUT = Clue(
    "a cut in the graph",
    ("no_grad", "detach", "requires_grad_(True)", "Variable(loss"),
    cases=("meta-learning", "no-grad-poisons-cache"),
)
ADAPTERS = Clue(
    "frozen parameters or adapters", ("LoRA", "PEFT", "frozen", "freeze", "requires_grad=False")
)
SEVERAL_OPTIMIZERS = Clue(
    "several optimizers",
    ("discriminator", "GAN", "two optimizers", "multiple optimizers", "optimizer_idx"),
)
ACCUMULATION = Clue(
    "gradient accumulation",
    ("accumulation", "accumulate_grad_batches", "accum_steps", "accum_iter", "micro_batch"),
)
SKIPPED_BATCH = Clue(
    "a skipped batch",
    ("skipping", "skip batch", "skipped batch", "skip this batch", "auto_find_batch_size"),
)
FUSED_OPTIMIZER = Clue(
    "a fused optimizer",
    ("fused=True", "fused Adam", "fused AdamW", "fused SGD"),
    cases=("fused-adam",),
)
SPEECH = Clue(
    "CTC or speech recognition",
    ("CTC", "CTCLoss", "wav2vec", "wav2vec2", "wer"),
    cases=("k80-wav2vec2",),
)
FP32_FAILS_TOO = Clue(
    "that fp32 fails too",
    ("switched to fp32", "also in fp32", "in fp32 too", "even in fp32", "even without AMP"),
)
SINGULAR_OP = Clue(
    "an op with a singular point",
    tuple(f"{op}Backward0" for op in ("Sqrt", "Log", "Pow", "Div", "Acos", "Std")),
)
