"""The symptoms and clues that several causes share. Each cause's entry lists its own.

torch's wordings come from running mixed and 16-bit operands through its ops on the CPU, from 1.13
to 2.14. Those of CUDA and of other libraries come from public reports, and have not been run.
Add what a program prints. A phrase taken from one person's description finds only that post again.
"""

import itertools
from collections.abc import Iterable

from ampsuite.causes.model import ERROR, HINT, NOTICE, WARNING, Clue, LogSymptom


def _near(these: Iterable[str], those: Iterable[str]) -> tuple[str, ...]:
    """One of each within a few words, in either order."""
    pairs = list(itertools.product(these, those))
    return (*(f"{a} * {b}" for a, b in pairs), *(f"{b} * {a}" for a, b in pairs))


_BEFORE_THE_DTYPES = (
    *("same dtype", "same dtypes", "same data type", "same type", "same scalar type"),
    *("dtypes match", "dtypes must", "dtype mismatch", "type mismatch", "mismatched dtypes"),
    *("expected scalar type", "expected dtype", "expected type", "expected object of scalar type"),
    *("Found dtype", "Expected out tensor to have dtype", "assign a gradient with dtype"),
    *("input must have the type", "Type promoting not supported", "match query dtype"),
    *("scalar types: Long, Int", "different types", "different dtypes", "inconsistent type"),
)
_AFTER_THE_DTYPES = (
    *("should be the same", "must have the same", "does not equal", "does not match"),
    *("did not match", "doesn't match", "must match"),
)
_MIXED_DTYPES = (
    *(f"{cue} * <16bit>" for cue in _BEFORE_THE_DTYPES),
    *(f"<16bit> * {cue}" for cue in _AFTER_THE_DTYPES),
    # These do not say which dtypes met.
    *(f"{verb} the same dtype" for verb in ("must have", "to have", "all have", "are not")),
    *(f"{verb} have same dtype" for verb in ("must", "should")),
    *("must have the same scalar type", "must be same dtype", "must be the same dtype"),
    "Expected self.dtype to be equal to src.dtype",
    "mixed dtype (CPU)",
    "invalid dtype for bias",
    "assigned grad has data of a different type",
    "have incompatible tensor type",
    "Tensors of the same index must be on the same device and the same dtype",
    "requires the same element type for all operands",
    "Unexpected floating ScalarType in at::autocast",
)
_BOTH_16_BIT_DTYPES = (
    *(
        f"{cue} * {first} * {second}"
        for cue in ("same dtype", "same type", "dtypes match", "scalar type", "Input type")
        for first, second in (("<fp16>", "<bf16>"), ("<bf16>", "<fp16>"))
    ),
    "Unexpected floating ScalarType in at::autocast",
)
_WANTS_16_BITS = (
    *(f"only {verb} <16bit> and <16bit>" for verb in ("support", "supports")),
    *("Expected q_dtype", "dtype in [<16bit>", "dtype == <16bit> * AssertionError"),
    "to all be of dtype: {<16bit>",
    "must be in dtype of <16bit>",
)
_NO_KERNEL = (
    *("not implemented for <16bit>", "not supported on * for <16bit>"),
    *(f"unsupported {kind} <16bit>" for kind in ("ScalarType", "dtype", "type", "data type")),
    "Low precision dtypes not supported",
    "doesn't support tensors of type: <16bit>",
    "cuFFT only supports dimensions whose sizes are powers of two",
    "must be either float or double",
    "only supported for half, float and double tensors",
    "Expected both inputs to be Half, Float or Double",
    "<16bit> * of float, double, cfloat or cdouble types",
    "doesn't handle types other than float and double",
    "scalar types: * Float, Double; but got <16bit>",
    "only works on Float Tensor",
    "must be a float tensor",
    "<exception> * only supports <fp32>",
    "<16bit> is not supported on MPS",
    # NumPy, SciPy, OpenCV, Numba and pandas
    *("array type <16bit> is unsupported", "array type * <16bit> not supported"),
    *("data type <16bit> not understood", "src data type = 23 is not supported"),
    *("No matching definition for argument type * <16bit>", "<16bit> indexes are not supported"),
)

_SLOWER = _near(
    ["<amp>"],
    (
        *("slower", "slowdown", "slow down", "slows down", "same speed", "takes longer"),
        *(f"{how} slow" for how in ("very", "so", "too", "extremely")),
        *("no speedup", "no speed up", "more training time", "lower speed"),
        *(f"{no} {gain}" for no in ("not", "isn't", "no") for gain in ("faster", "any faster")),
        *(f"{no} {gain}" for no in ("not", "doesn't") for gain in ("speed up", "accelerate")),
        *(f"{no} improve {what}" for no in ("not", "doesn't") for what in ("speed", "performance")),
    ),
)
_MORE_MEMORY = _near(
    ["<amp>"],
    (
        *(f"{more} memory" for more in ("more", "more GPU", "higher", "increased", "increases")),
        *("more VRAM", "same memory", "memory usage increases", "memory * is higher"),
        *(f"{no} {verb} * memory" for no in ("not", "doesn't") for verb in ("reduce", "save")),
        *(f"memory * not {verb}" for verb in ("reduced", "decreased", "decrease")),
    ),
)
_WORSE_RESULTS = _near(
    ["<amp>"],
    (
        *("worse", "degrades", "degraded", "degradation", "less accurate", "higher loss"),
        *(f"{what} {verb}" for what in ("accuracy", "performance") for verb in ("drop", "drops")),
        *("lower accuracy", "drop in accuracy", "results differ", "loss of precision"),
        *(f"{kind} results" for kind in ("different", "wrong", "incorrect", "inconsistent")),
    ),
)
_LOSS_WORDINGS = ("loss {}", "loss: tensor({}", "loss <becomes> {}", "losses <becomes> {}")
_MEASURE = "`ampsuite audit FILE:FUNCTION` measures this on your own model, against fp32."

# Symptoms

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
    "An op got operands of two dtypes",
    _MIXED_DTYPES,
    cases=(
        "dtype-mismatch",
        "custom-function-dtype",
        "recompute-without-autocast",
        "encoder-fast-path",
    ),
)
TWO_16_BIT_DTYPES = LogSymptom(
    "Two 16-bit dtypes met in one op",
    _BOTH_16_BIT_DTYPES,
    cases=("precision-settings-conflict", "nested-autocast-dtypes"),
    note="Something asks for fp16 and something else for bf16. Autocast defaults to fp16 on CUDA.",
)
WANTS_16_BITS = LogSymptom(
    "A kernel that takes only 16 bits got fp32",
    _WANTS_16_BITS,
    weight=ERROR // 2,  # some libraries only warn
    note="Autocast does not cast for an extension, and a norm layer before it returns fp32.",
)
NAMES_TWO_DTYPES = LogSymptom(
    "An error names a 16-bit dtype and fp32",
    ("<exception> * <16bit> * <fp32>", "<exception> * <fp32> * <16bit>"),
    weight=HINT + 100,
    vague=True,
)
NAMES_16_BITS = LogSymptom(
    "An error names a 16-bit dtype",
    ("<exception> * <16bit>",),
    weight=HINT + 100,
    note="Its wording is not known here, so the causes are a guess.",
    vague=True,
)
CUDA_LIBRARY_REFUSES = LogSymptom(
    "cuDNN or cuBLAS refused its operands",
    ("CUDNN_STATUS_BAD_PARAM", "CUDNN_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_NOT_SUPPORTED"),
    weight=HINT,
    note="If it happens in fp32 too, mixed precision is not the cause.",
    vague=True,
)
RECOMPUTE_DIFFERS = LogSymptom(
    "A recomputed forward pass differs from the first",
    (
        "Recomputed values for the following tensors have different metadata",
        "_to_copy.default * encountered during backward",
    ),
    weight=WARNING,
    note="If it happens in fp32 too, mixed precision is not the cause.",
)
CACHED_CAST_IN_A_TRACE = LogSymptom(
    "Tracing met a tensor that requires grad",
    ("Cannot insert a Tensor that requires grad as a constant",),
    cases=("trace-meets-cached-weights",),
    weight=WARNING,
    note="Under autocast, pass `cache_enabled=False`. In fp32 it has another cause.",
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
NO_KERNEL = LogSymptom("An op or a library lacks this 16-bit dtype", _NO_KERNEL)
AUTOCAST_REFUSES_DTYPE = LogSymptom(
    "Autocast does not support this dtype here",
    ("autocast, but the target dtype is not supported",),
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
        "Reducing dynamic loss scale from 1 to",
        *(
            f"{scale} {verb} to {end}"
            for scale in ("scale", "scaler")
            for verb in ("drops", "goes")
            for end in ("0", "zero")
        ),
    ),
    cases=("k80-wav2vec2",),
    note=(
        "The scale falls because the gradients are non-finite at every scale. "
        "Look for what made them so."
    ),
    ambiguous=True,
)
SKIPPED_STEP = LogSymptom(
    "A step was skipped for an overflow",
    (
        "Gradient overflow. Skipping step",
        "OVERFLOW! Rank <0> Skipping step",
        "Overflow detected. Skipping step",
    ),
    weight=NOTICE,
    note=(
        "Healthy at the start, while the scale settles, and now and then later. The causes below "
        "apply only if step after step is skipped and the scale keeps falling."
    ),
    ambiguous=True,
)
BAD_LOSS = LogSymptom(
    "The loss is NaN or infinite",
    (
        *(text.format(value) for text in _LOSS_WORDINGS for value in ("nan", "inf")),
        *("NaN loss", "non-finite loss", "infinite loss", "loss is not finite"),
        *("loss is infinite", "loss became infinite", "loss is non-finite", "loss Infinity"),
        *(f"loss_{part} nan" for part in ("train", "val", "total", "avg", "cls", "d", "g")),
        *("NaN losses", "NaN in loss", "NaN in the loss", "NaN during training", "NaN training"),
        "NaN or Inf found in input tensor",
        # Hugging Face's Trainer logs a NaN loss as 0.
        *("'loss': 0.0, 'grad * nan", "'loss': '0', 'grad * nan"),
        "Detected inf/nan during batch_number",
    ),
    cases=("k80-wav2vec2",),
    weight=WARNING,
    ambiguous=True,
)
BAD_OUTPUT = LogSymptom(
    "The model's output is NaN or infinite",
    (
        "probability tensor contains either `inf`, `nan`",
        *("invalid value encountered in cast", "overflow encountered in reduce"),
        "A tensor with * NaNs was produced",
        "matrix contains invalid numeric entries",
        "cost matrix is infeasible",
        "assert (boxes1[:, 2:] >= boxes1[:, :2]).all()",
        "all elements of input should be between 0 and 1",
        *("contain Inf/NaN", "Input contains NaN", "constraint * but found invalid values"),
        *("tensor([nan, nan", "tensor([inf, inf", "black image", "black images", "black video"),
        *(
            wording.format(what)
            for what in ("output", "outputs", "logits", "latents", "predictions")
            for wording in ("NaN {}", "{} nan", "{} is nan", "{} are nan", "{} tensor([nan")
        ),
        *_near(["<amp>"], ("produces NaN", "returns NaN", "gives NaN", "causes NaN", "NaNs")),
    ),
    cases=("inference-overflow",),
    weight=WARNING,
    ambiguous=True,
)
BAD_WEIGHTS = LogSymptom(
    "A weight is NaN or infinite",
    (
        *(f"{what} {verb} nan" for what in ("weights", "parameters") for verb in ("are", "become")),
        *(
            "NaN weights",
            "NaN in weights",
            "weight tensor([nan",
            "Parameter containing: tensor([nan",
        ),
    ),
    weight=3 * WARNING,
    note="A scaler skips a step whose gradients are not finite, so something got past it.",
)
NAN_WHEN_COMPILED = LogSymptom(
    "Compiled code gives NaN",
    _near(("torch.compile", "compiled model"), ("nan", "NaNs")),
    weight=2 * WARNING,
    note="If it happens without `torch.compile` too, look at the causes of a NaN loss instead.",
)
OVERFLOW_WHEN_COMPILED = LogSymptom(
    "Compiled code overflows where eager code does not",
    (
        *(f"eager * * {name} * inf" for name in ("compile", "compiled", "inductor")),
        *_near(["torch.compile"], ("overflow", "overflows", "skipped steps")),
    ),
    weight=2 * WARNING,
)
INF_IN_FP16 = LogSymptom(
    "A printed fp16 tensor holds inf",
    ("tensor([<inf>], dtype=<fp16>", "array([<inf>], dtype=<fp16>"),
    weight=2 * WARNING,
    note="fp16 turns every value above 65504 into inf.",
)
SOME_NAN = LogSymptom(
    "Something is NaN",
    (
        "<exception> * nan",
        *_near(["<amp>"], ("<becomes> NaN", "NaN values", "NaN problem")),
    ),
    weight=HINT - 100,
    vague=True,
    ambiguous=True,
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
        *("NaN grad", "NaN grads", "grad tensor([nan", "grad norm is nan", "gradients become NaN"),
    ),
    weight=HINT,
    note=(
        "Under a scaler an occasional non-finite gradient is healthy: that step is skipped. "
        "Anomaly mode and `error_if_nonfinite` stop on those too."
    ),
    ambiguous=True,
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
    ambiguous=True,
)
WORSE_THAN_FP32 = LogSymptom(
    "Results are worse than in fp32",
    _WORSE_RESULTS,
    weight=HINT,
    note=_MEASURE,
    ambiguous=True,
)
NOT_FASTER = LogSymptom("Mixed precision is not faster", _SLOWER, weight=HINT, note=_MEASURE)
MORE_MEMORY = LogSymptom(
    "Mixed precision saves no memory", _MORE_MEMORY, weight=HINT, note=_MEASURE
)

# Clues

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
    (
        *("switched to fp32", "also in <fp32>", "in <fp32> too", "even in <fp32>"),
        *("also with <fp32>", "even with <fp32>", "even without <amp>"),
    ),
)
IN_BF16 = Clue(
    "a run in bf16",
    (
        *("bf16: true", "bf16-mixed", "bf16: enabled: true", "precision <bf16>", "pure <bf16>"),
        *("Using <bf16>", "training in <bf16>", "autocast * dtype=<bf16>", "amp_dtype <bf16>"),
    ),
)
AT_THE_START = Clue(
    "NaN from the very first batch",
    (
        *(f"{step} 0 loss nan" for step in ("step", "iter", "iteration", "batch")),
        *(f"from the {when}" for when in ("first batch", "first step", "first iteration")),
    ),
)
AFTER_ONE_STEP = Clue(
    "NaN or inf from the second step on",
    (
        *(
            f"{step} {n} loss <0> * {step} {n + 1} loss nan"
            for step in ("step", "iter")
            for n in (0, 1)
        ),
        *(f"after {when}" for when in ("the first step", "one step", "the first update")),
        *("after optimizer.step", "after the first iteration"),
    ),
    weight=3,
)
SINGULAR_OP = Clue(
    "an op with a singular point",
    tuple(f"{op}Backward0" for op in ("Sqrt", "Log", "Pow", "Div", "Acos", "Std")),
)
COMPILED_BACKWARD = Clue(
    "a compiled backward pass",
    (
        *(
            "CompiledFunctionBackward",
            "call_compiled_backward",
            "user_fn * _functorch * in backward",
        ),
        *_near(["torch.compile"], ("gradient", "gradients")),
    ),
    weight=2,
)
