"""Causes in values that 16 bits, or any number of bits, cannot hold."""

from ampsuite.causes import signs
from ampsuite.causes.model import (
    HINT,
    WARNING,
    WITHOUT_AUTOCAST,
    Cause,
    Clue,
    Harm,
    LogSymptom,
    Situation,
)

FP16_MAX = 65504.0
FP16_SMALLEST = 2.0**-24
COLLAPSED_BELOW = 1e-4  # where fairseq's scaler gives up

_FINE_IN_MORE_RANGE = tuple(
    wording.format(dtype)
    for dtype in ("<fp32>", "<bf16>")
    for wording in (
        "{} works",
        "{} is fine",
        "fine in {}",
        "fine with {}",
        "works in {}",
        "works with {}",
    )
)
_INFERENCE = Clue(
    "inference",
    (
        *("inference * nan", "nan * inference", "black image", "black images"),
        *("invalid value encountered in cast", "probability tensor", "NaNs was produced"),
    ),
)
_NORM_WEIGHTS_STAY = LogSymptom(
    "A norm layer's weights stay at 1",
    tuple(
        f"{layer} {text}"
        for layer in ("norm", "LayerNorm", "RMSNorm")
        for text in (
            "weight min 1.0 max 1.0",
            "weight * tensor([1., 1., 1., * dtype=<bf16>",
            "weights * not updated",
            "weights * not change",
            "weights * stay at 1",
        )
    ),
    weight=WARNING,
    note="Expected only if they are frozen, or training has not begun.",
)


def has_collapsed(scale: float, is_falling: bool) -> bool:
    """A loss scale may settle below 1, so there it has collapsed only if it is still falling."""
    return scale < (1 if is_falling else COLLAPSED_BELOW)


CAUSES = (
    Cause(
        id="nonfinite-input",
        family="range",
        summary="A batch contains NaN or inf.",
        fix="Repair or drop those samples where the data is loaded.",
        tell_apart="`torch.isfinite(batch).all()` is false, and the same batch fails in fp32.",
        symptoms={
            signs.COLLAPSED_SCALE: 2,
            signs.SKIPPED_STEP: 2,
            signs.SOME_NAN: 3,
            signs.BAD_LOSS: 2,
            signs.BAD_OUTPUT: 3,
        },
        clues=(
            signs.SPEECH,
            signs.FP32_FAILS_TOO,
            Clue(
                "NaN in the data",
                (
                    "NaN in the data",
                    "data contains NaN",
                    "input: tensor([nan",
                    "inputs: tensor([nan",
                ),
            ),
        ),
        harm=Harm.BAD_VALUE,
    ),
    Cause(
        id="nonfinite-weights",
        family="range",
        summary="The weights hold NaN or inf before the first step, as initialised or as loaded.",
        fix=(
            "Go back to a checkpoint whose weights are finite, and check weights before saving "
            "them."
        ),
        tell_apart=(
            "Every batch fails from the first, in fp32 too, and `torch.isfinite(p).all()` is "
            "false for some parameter."
        ),
        symptoms={
            signs.COLLAPSED_SCALE: 4,
            signs.BAD_LOSS: 5,
            signs.BAD_OUTPUT: 2,
            signs.BAD_WEIGHTS: 1,
        },
        clues=(signs.RESUMING, signs.FP32_FAILS_TOO, signs.AT_THE_START),
        harm=Harm.BLOW_UP,
    ),
    Cause(
        id="infeasible-target",
        family="range",
        summary=(
            "The target makes the loss infinite in any precision, as when a CTC transcript is too "
            "long for its frames."
        ),
        fix=(
            "Filter out such samples or repair their lengths; for CTC, `zero_infinity=True` "
            "ignores them."
        ),
        tell_apart=(
            "Inputs and outputs are finite, and the same batch has an infinite loss in fp32."
        ),
        symptoms={signs.COLLAPSED_SCALE: 3, signs.BAD_LOSS: 4},
        clues=(
            signs.SPEECH,
            signs.FP32_FAILS_TOO,
            Clue("an infinite CTC loss", ("CTC * loss inf", "CTC * loss is inf", "loss_ctc inf")),
        ),
        harm=Harm.BAD_VALUE,
    ),
    Cause(
        id="forward-overflow",
        family="range",
        summary="An activation grows past 65504, the largest fp16 value.",
        fix=(
            "Run the operation that overflows in fp32, with any that take its result while it is "
            f"that large: {WITHOUT_AUTOCAST}. Their weights must be fp32 too. Or use bf16 in place "
            "of fp16."
        ),
        tell_apart=(
            "The loss is non-finite before it is scaled, and finite on the same batch in fp32 or "
            "bf16."
        ),
        symptoms={
            signs.COLLAPSED_SCALE: 1,
            signs.SKIPPED_STEP: 1,
            signs.SOME_NAN: 1,
            signs.BAD_LOSS: 1,
            signs.BAD_OUTPUT: 1,
            signs.INF_IN_FP16: 1,
            signs.BAD_GRADIENT: 2,
            signs.WORSE_THAN_FP32: 4,
        },
        clues=(
            Clue("a model pretrained in bf16", ("T5", "mT5", "Gemma")),
            Clue("that fp32 or bf16 is fine", _FINE_IN_MORE_RANGE, weight=2),
            _INFERENCE,
        ),
        unlikely_with=(signs.IN_BF16, signs.FP32_FAILS_TOO),
        situations={
            "inference": Situation(
                "inference-overflow:black-image",
                "An activation grows past 65504, the largest fp16 value, and the output becomes "
                "NaN: a black image, or probabilities that cannot be sampled. It is often in the "
                "decoder or the attention.",
                "Run the operation that overflows in fp32, with any that take its result while it "
                f"is that large: {WITHOUT_AUTOCAST}. Their weights must be fp32 too. Or use bf16 "
                "in place of fp16.",
                (_INFERENCE,),
            ),
        },
        harm=Harm.BLOW_UP,
    ),
    Cause(
        id="nonfinite-gradient",
        family="range",
        summary="The loss is finite but its gradient is not, at any scale, as with `sqrt` at 0.",
        fix=(
            "Keep the op's input away from its singular point: mask or clamp the input and not "
            "the result, or add an epsilon, of at least 1e-4 in fp16."
        ),
        tell_apart=(
            "The gradient is non-finite in fp32 too, where `torch.autograd.detect_anomaly()` "
            "names the op."
        ),
        symptoms={
            signs.COLLAPSED_SCALE: 5,
            signs.SKIPPED_STEP: 3,
            signs.SOME_NAN: 2,
            signs.BAD_GRADIENT: 1,
            signs.BAD_LOSS: 6.2,
        },
        clues=(signs.FP32_FAILS_TOO, signs.SINGULAR_OP, signs.AFTER_ONE_STEP),
        harm=Harm.BLOW_UP,
    ),
    Cause(
        id="mask-overflow",
        family="range",
        summary="A masking constant such as -1e9 does not fit in fp16.",
        fix=(
            "Mask with `masked_fill` and `torch.finfo(dtype).min`, for the dtype of the tensor "
            "that is masked, in place of a fixed constant."
        ),
        tell_apart=(
            "The code has a literal beyond 65504, and the failure is at the mask or in the "
            "softmax of a fully masked row."
        ),
        symptoms={
            LogSymptom(
                "A constant does not fit in 16 bits",
                ("converted to type * <16bit> without overflow",),
            ): 1,
            signs.BAD_LOSS: 3,
            signs.BAD_OUTPUT: 4,
            signs.INF_IN_FP16: 3,
        },
        clues=(Clue("a mask constant", ("masked_fill", "-1e9", "-1e10", "-1e30")),),
        unlikely_with=(signs.IN_BF16, signs.FP32_FAILS_TOO),
        proven_by=r"(Half|BFloat16).* without overflow",
        harm=Harm.BAD_VALUE,
    ),
    Cause(
        id="underflow",
        family="range",
        summary="A loss, an epsilon or an update is so small that it rounds to zero in 16 bits.",
        fix=(
            f"Compute that quantity in fp32: {WITHOUT_AUTOCAST}. An epsilon of at least 1e-4 also "
            "survives fp16."
        ),
        tell_apart="A value is exactly 0 in fp16 where fp32 gives something below about 6e-8.",
        symptoms={
            signs.BAD_LOSS: 6,
            signs.BAD_GRADIENT: 3,
            signs.INF_IN_FP16: 2,
            signs.WORSE_THAN_FP32: 3,
            LogSymptom(
                "The loss is exactly zero",
                ("loss becomes 0", "loss became 0", "loss becomes zero", "loss is exactly 0"),
                cases=("spectrogram-vit",),
                weight=HINT,
            ): 1,
        },
        clues=(signs.SINGULAR_OP,),
        unlikely_with=(signs.IN_BF16, signs.FP32_FAILS_TOO),
        situations={
            "average": Situation(
                "updates-round-away:ema",
                "A running average is kept in 16 bits, and each small update to it rounds away.",
                "Keep the average in fp32.",
            ),
        },
        harm=Harm.BAD_VALUE,
    ),
    Cause(
        id="precision-loss",
        family="range",
        summary=(
            "A value is in range, but 16 bits are too coarse for it, as with positions or long "
            "sums."
        ),
        fix=(f"Compute those values in fp32: {WITHOUT_AUTOCAST}."),
        tell_apart=(
            "Everything is finite, the gap from fp32 grows with length or count, and bf16 is "
            "worse than fp16."
        ),
        symptoms={
            signs.NO_LEARNING: 6,
            signs.WORSE_THAN_FP32: 1,
            _NORM_WEIGHTS_STAY: 1,
        },
        clues=(signs.IN_BF16,),
        situations={
            "updates": Situation(
                "pure-bf16-training:norm-weights",
                "The weights are stored in 16 bits, and an update of less than about a 256th of "
                "a bf16 weight rounds away. Norm weights, which start at 1, stall first.",
                "Keep the trained parameters in fp32: remove any cast to 16 bits, or call "
                "`.float()` on the model before it trains. Or use an optimizer with fp32 master "
                "weights, Kahan summation or stochastic rounding.",
                (
                    _NORM_WEIGHTS_STAY,
                    signs.NO_LEARNING,
                    Clue(
                        "bf16 weights",
                        ("pure <bf16>", "bf16-true", "model.to(<bf16>)", "model.bfloat16()"),
                    ),
                ),
            ),
        },
    ),
    Cause(
        id="norm-stats-poisoned",
        family="range",
        summary=(
            "An overflow in the forward pass left a norm layer's running statistics non-finite; "
            "the scaler protects only weights."
        ),
        fix=(
            "Keep non-finite values out of the norm layer's input. Or copy its buffers before "
            "each forward pass, and restore them if the pass leaves them non-finite."
        ),
        tell_apart=(
            "The loss is finite in `train()` and NaN in `eval()`, and some `running_mean` or "
            "`running_var` is non-finite."
        ),
        symptoms={
            LogSymptom(
                "A norm layer's running statistics are NaN or infinite",
                tuple(
                    f"running_{name} * {value}"
                    for name in ("mean", "var")
                    for value in ("nan", "inf")
                ),
                weight=5 * WARNING,
            ): 1,
            signs.BAD_LOSS: 7,
            signs.BAD_OUTPUT: 5,
        },
        clues=(
            Clue(
                "a finite loss in training, and NaN in validation",
                (
                    *(
                        f"{train} loss <0> * {held_out} loss nan"
                        for train in ("train", "training")
                        for held_out in ("val", "valid", "validation")
                    ),
                    *("only in eval", "only in validation", "only during validation"),
                ),
                weight=3,
            ),
            Clue(
                "batch normalisation",
                (
                    "BatchNorm",
                    "BatchNorm1d",
                    "BatchNorm2d",
                    "batch_norm",
                    "running_var",
                    "running_mean",
                ),
            ),
        ),
        harm=Harm.BLOW_UP,
    ),
    Cause(
        id="scale-collapse",
        family="range",
        summary=(
            "The loss scale halves step after step. This follows from another fault, which makes "
            "every gradient non-finite."
        ),
        fix=(
            "Find the first non-finite value and fix that. A lower minimum scale only postpones "
            "the stop."
        ),
        tell_apart=(
            "`scaler.get_scale()` falls below 1 and keeps falling. A few skips while it settles "
            "are healthy."
        ),
        symptoms={signs.COLLAPSED_SCALE: 7},
        proven_by=r"(?i)minimum.*loss scale|loss scale.*minimum",
        harm=Harm.AFTERMATH,
        leads_to=(Harm.BLOW_UP, Harm.AFTERMATH),
    ),
)
