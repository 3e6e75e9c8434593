"""Causes outside the user's code: the GPU, the wheel, or torch itself."""

from ampsuite.causes import shared
from ampsuite.causes.model import HINT, Cause, Clue, LogSymptom

CAUSES = (
    Cause(
        id="gpu-unsupported",
        family="hardware",
        summary="This build of torch holds no kernels for the card.",
        fix="Install a release or a CUDA build that covers the card's compute capability.",
        tell_apart=(
            "`torch.cuda.get_arch_list()` has nothing for `torch.cuda.get_device_capability()`, "
            "and fp32 fails too."
        ),
        symptoms={
            LogSymptom(
                "The wheel has no kernels for the card",
                (
                    "no kernel image is available",
                    "is not compatible with the current PyTorch installation",
                    "PyTorch no longer supports this GPU",
                    "does not include kernels for this GPU",
                    "cuda capability supported by this version of PyTorch",
                    "CCs this version of PyTorch was built for",
                    "which is of compute capability",
                    "which is of cuda capability",
                    "cudaErrorNoKernelImageForDevice",
                ),
                cases=("k80-wav2vec2",),
            ): 1
        },
        proven_by=r"no kernel image",
    ),
    Cause(
        id="no-native-precision",
        family="hardware",
        summary="The card has no native arithmetic for the chosen 16-bit dtype.",
        fix="Use bf16 from compute capability 8.0, fp16 from 5.3, and fp32 on older cards.",
        tell_apart=(
            "`torch.cuda.get_device_capability()` is below 8.0 for bf16, or below 5.3 for fp16."
        ),
        symptoms={
            LogSymptom(
                "The device has no such 16-bit arithmetic",
                (
                    "Device does not support bfloat16",
                    "Bfloat16 is only supported on GPUs with compute capability",
                    "Your setup doesn't support bf16",
                    "bf16 * requires .target sm_80",
                    *("CUBLAS_STATUS_ARCH_MISMATCH", "CUDNN_STATUS_ARCH_MISMATCH"),
                    "CUBLAS_STATUS_NOT_SUPPORTED * * CUDA_R_16BF",
                    "bf16 is only supported on A100",
                    "only supports Ampere GPUs or newer",
                    "BFloat16 is only supported on MacOS 14",
                    "mixed precision requires a GPU",
                    "<amp> is only available on GPU",
                    "mixed precision requires PyTorch * and a supported device",
                    "Mixed precision training with AMP or APEX * * can only be used on",
                    "do not support efficient float16 computation",
                    "Type <16bit> is not supported on your device",
                    "does not support bfloat16 compilation natively",
                    "your device does NOT support faster training with --fp16",
                ),
                cases=("k80-wav2vec2",),
            ): 1,
            shared.AUTOCAST_REFUSES_DTYPE: 1,
            shared.NAMES_16_BITS: 3,
            shared.NOT_FASTER: 2,
            shared.NONSENSE_IN_FP16: 2,
        },
        clues=(
            Clue(
                "a card without tensor cores",
                ("K80", "P40", "P100", "M40", "GTX", "1080 Ti", "1080Ti"),
            ),
        ),
        proven_by=r"does not support bfloat16",
        mild=True,
    ),
    Cause(
        id="torch-bug",
        family="torch-bugs",
        summary="A defect in torch itself, which a later release may have fixed.",
        fix="Move to a release without the defect, or use the workaround in the case's fixed form.",
        tell_apart=(
            "The same correct code behaves differently on another release: `ampsuite bisect` "
            "finds where."
        ),
        case="fused-sgd-skips-weights",
        symptoms={
            shared.MIXED_OPERANDS: 3,
            shared.NAN_WHEN_COMPILED: 1,
            shared.WRONG_WHEN_TRACED: 1,
            shared.CUDA_LIBRARY_REFUSES: 2,
            shared.OVERFLOW_WHEN_COMPILED: 2,
            shared.RECOMPUTE_DIFFERS: 2,
            shared.CACHED_CAST_IN_A_TRACE: 1,
            LogSymptom(
                "Attention refuses the mask's dtype",
                ("match query dtype * <16bit>",),
                cases=("attention-float-mask",),
                weight=HINT,
                note="A boolean mask works in any precision.",
            ): 1,
            LogSymptom(
                "PReLU refuses mixed dtypes",
                ("prelu: Type promoting not supported",),
                cases=("prelu-under-autocast",),
            ): 1,
            LogSymptom(
                "An assertion inside torch failed",
                ("INTERNAL ASSERT FAILED * * please report a bug to PyTorch",),
                weight=HINT,
                note="If it happens in fp32 too, mixed precision is not the cause.",
            ): 1,
            shared.NO_GRAPH: 4,
            shared.AUTOCAST_REFUSES_DTYPE: 2,
        },
        clues=(
            Clue(
                "torch's attention fast path",
                ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"),
                cases=("encoder-fast-path",),
            ),
            Clue(
                "a recomputation in another dtype",
                (
                    "saved metadata * <16bit> * recomputed metadata * <fp32>",
                    "saved metadata * <fp32> * recomputed metadata * <16bit>",
                ),
            ),
            Clue(
                "a layer that autocast is known to mishandle",
                ("modules/adaptive.py", "attention/bias.py", "per_sample_weights", "lfilter"),
            ),
            Clue(
                "code that `torch.compile` generated", ("extern_kernels", "BackendCompilerFailed")
            ),
        ),
    ),
    Cause(
        id="autocast-state-leak",
        family="torch-bugs",
        summary="Autocast stays on, or changes dtype, where the code did not ask for it.",
        fix=(
            "Enter a new `with torch.autocast(...)` each time, and do not re-enter one autocast "
            "object, as a decorated recursive function does."
        ),
        tell_apart=(
            "Outside every autocast region, a product of two fp32 matrices comes out in 16 bits."
        ),
        case="recursive-autocast-leaks",
        symptoms={
            LogSymptom(
                "Autocast stays on",
                tuple(
                    f"autocast {verb} {state}"
                    for verb in ("stays", "remains")
                    for state in ("on", "enabled")
                ),
                weight=HINT,
            ): 1
        },
    ),
)
