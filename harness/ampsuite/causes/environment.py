"""Causes outside the training loop: the GPU, torch's release and bugs, settings, and cost."""

from dataclasses import dataclass

from ampsuite.causes import signs
from ampsuite.causes.model import ERROR, HINT, NOTICE, WARNING, Cause, Clue, LogSymptom


@dataclass(frozen=True)
class MissingApi:
    """A part of torch's mixed-precision API, and the release that added it."""

    name: str
    first_release: str
    errors: tuple[str, ...]  # what an older torch says

    @property
    def advice(self) -> str:
        return f"{self.name} came with torch {self.first_release}."


def _named(name: str, first_release: str) -> MissingApi:
    module, _, attribute = name.rpartition(".")
    errors = [f"module '{module}' has no attribute '{attribute}'", f"No module named '{name}'"]
    if module != "torch":  # which begins every other module's name too
        errors.append(f"cannot import name '{attribute}' from '{module}'")
    return MissingApi(f"`{name}`", first_release, tuple(errors))


_NAMES = {
    "1.6": ("cuda.amp", "cuda.amp.autocast", "cuda.amp.GradScaler", "cuda.amp.custom_fwd"),
    "1.10": ("autocast", "cuda.is_bf16_supported", "get_autocast_gpu_dtype"),
    "1.12": ("amp", "distributed.fsdp.sharded_grad_scaler"),
    "2.3": ("amp.GradScaler", "GradScaler"),
    "2.4": (
        *("amp.custom_fwd", "amp.custom_bwd", "amp.is_autocast_available"),
        *("get_autocast_dtype", "set_autocast_dtype"),
    ),
    "2.6": ("distributed.fsdp.fully_shard", "distributed.fsdp.MixedPrecisionPolicy"),
}

APIS = (
    *(_named(f"torch.{name}", release) for release, names in _NAMES.items() for name in names),
    MissingApi("fp16 autocast on the CPU", "2.2", ("AutocastCPU only support Bfloat16",)),
    MissingApi(
        "`is_bf16_supported(including_emulation=...)`",
        "2.3",
        ("unexpected keyword argument 'including_emulation'",),
    ),
    MissingApi(
        "`torch.is_autocast_enabled(device_type)`",
        "2.4",
        ("is_autocast_enabled() takes no arguments", "is_autocast_enabled() takes no keyword"),
    ),
    MissingApi("Autocast on `mps`", "2.5", ("unsupported autocast device_type 'mps'",)),
)

CAUSES = (
    Cause(
        id="gpu-unsupported",
        family="hardware",
        summary="This build of torch holds no kernels for the GPU.",
        fix="Install a release or a CUDA build that covers the GPU's compute capability.",
        tell_apart=(
            "`torch.cuda.get_arch_list()` has nothing for `torch.cuda.get_device_capability()`, "
            "and fp32 fails too."
        ),
        symptoms={
            LogSymptom(
                "The wheel has no kernels for the GPU",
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
        summary="The GPU has no native arithmetic for the chosen 16-bit dtype.",
        fix="Use bf16 from compute capability 8.0, fp16 from 5.3, and fp32 on older GPUs.",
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
            signs.AUTOCAST_REFUSES_DTYPE: 1,
            signs.NAMES_16_BITS: 3,
            signs.NOT_FASTER: 2,
        },
        clues=(
            Clue(
                "a GPU without tensor cores",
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
        fix="Move to a release without the defect, or use the case's workaround.",
        tell_apart=(
            "The same correct code behaves differently on another release: `ampsuite bisect` "
            "finds where."
        ),
        case="fused-sgd-skips-weights",
        symptoms={
            signs.MIXED_OPERANDS: 4,
            signs.NAN_WHEN_COMPILED: 1,
            signs.CUDA_LIBRARY_REFUSES: 2,
            signs.OVERFLOW_WHEN_COMPILED: 2,
            signs.RECOMPUTE_DIFFERS: 3,
            signs.CACHED_CAST_IN_A_TRACE: 1,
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
            signs.NO_GRAPH: 4,
            signs.AUTOCAST_REFUSES_DTYPE: 2,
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
    Cause(
        id="torch-too-old",
        family="setup",
        summary="The code uses a part of the mixed-precision API that this torch lacks.",
        fix=(
            "Upgrade torch, or use the older spelling, such as `torch.cuda.amp.GradScaler()` and "
            "`torch.cuda.amp.autocast()`."
        ),
        tell_apart="`torch.__version__` is below the release that brought the name.",
        symptoms={
            LogSymptom("This torch lacks a part of the API", api.errors, note=api.advice): 1
            for api in APIS
        },
    ),
    Cause(
        id="outdated-api",
        family="setup",
        summary=(
            "The code uses an older mixed-precision API, or mixes up the old and the new one's "
            "arguments."
        ),
        fix=(
            'Use `torch.autocast("cuda", dtype=...)` and `torch.amp.GradScaler("cuda")`, which '
            "replace `torch.cuda.amp` and `apex.amp`. The device type comes first, as a string "
            "without an index."
        ),
        tell_apart="The line names `torch.cuda.amp` or `apex.amp`, or passes no device type.",
        symptoms={
            LogSymptom(
                "The device type is missing, or not where it belongs",
                (
                    "required positional argument: 'device_type'",
                    "required keyword-only argument: 'device_type'",
                    "unexpected keyword argument 'device_type'",
                    "got multiple values for argument 'enabled'",
                    "unsupported autocast device_type 'cuda:<0>'",
                    "Expected `device_type` of type `str`",
                    "scale * * * full() received an invalid combination of arguments",
                    "full(): argument 'fill_value' * must be Number, not str",
                ),
            ): 1,
            LogSymptom(
                "The code wants `apex.amp`",
                (
                    "cannot import name 'amp' from 'apex'",
                    "module 'apex' has no attribute 'amp'",
                    "amp' has no attribute 'initialize'",
                    "amp' has no attribute 'scale_loss'",
                    "name 'amp' is not defined",
                    "No module named 'apex'",
                    "from apex import amp * * ImportError",  # PyPI's `apex` is another project
                ),
            ): 1,
            LogSymptom(
                "An older spelling is deprecated",
                (
                    "torch.cuda.amp * is deprecated",
                    "torch.cpu.amp * is deprecated",
                    "apex.amp is deprecated",
                ),
                weight=NOTICE,
                note="It still works, and is not the cause of another error.",
            ): 1,
        },
        proven_by=r"(autocast|custom_[fb]wd).* argument:? 'device_type'|'amp' from 'apex'"
        r"|^full\(\).*(must be Number, not str|got \(tuple, str,)",
        mild=True,
    ),
    Cause(
        id="precision-settings-conflict",
        family="setup",
        summary=(
            "Two settings or two layers each claim the precision, such as a trainer's flags, a "
            "DeepSpeed or FSDP configuration, and the script's own autocast or scaler."
        ),
        fix=(
            "Choose the precision in one place, and let that layer do the casting and the loss "
            "scaling."
        ),
        tell_apart=(
            "The launcher's configuration, the trainer's arguments and the script do not all "
            "name the same dtype, or more than one of them scales the loss."
        ),
        symptoms={
            LogSymptom(
                "A framework refuses its precision settings",
                (
                    "cannot be set to * is set in the DeepSpeed config",
                    "modes cannot be simultaneously enabled",
                    *("<16bit> and <16bit> cannot both", "At most one of <16bit> and <16bit>"),
                    "DeepSpeed config values that mismatch * <16bit>",
                    "is not supported in DeepSpeed. `precision` must be",
                    "<16bit> is not enabled but * parameters",
                    "<16bit> is enabled but * parameters",
                    *("Cannot enable both amp", "Cannot enable both torch autocast"),
                    "Precision * is invalid. Allowed precision values",
                    "Unknown mixed_precision mode",
                    "Amp and ZeRO are not currently compatible",
                    "gradient accumulation dtype combination is not supported",
                    "AcceleratorState has already been initialized * * mixed_precision",
                    "Model is in <16bit> precision but you want to use",
                    "does not allow for gradient clipping because it performs unscaling",
                ),
            ): 1,
            LogSymptom(
                "DeepSpeed overrides the script's autocast",
                ("torch.autocast is enabled outside DeepSpeed",),
                weight=WARNING,
            ): 1,
            signs.TWO_16_BIT_DTYPES: 2,
        },
        proven_by=r"cannot be simultaneously enabled|is set in the DeepSpeed config",
        leads_to=("dtype-mismatch", "fp16-params", "bf16-with-scaler"),
    ),
    Cause(
        id="sharded-dtypes-differ",
        family="setup",
        summary="Parameters that FSDP or DeepSpeed shards as one unit have different dtypes.",
        fix=(
            "Cast the whole model to one dtype before wrapping it, and set the 16-bit dtype in "
            "the mixed-precision policy; or wrap the odd parameters as a unit of their own."
        ),
        tell_apart=(
            "`{p.dtype for p in model.parameters()}` has two members before wrapping, as after "
            "adding fp32 adapters to a 16-bit model."
        ),
        symptoms={
            LogSymptom(
                "Sharded tensors differ in dtype",
                (
                    *("with uniform dtype", "requires uniform dtype", "expects uniform * dtype"),
                    "output tensor must have the same type as input tensor",
                ),
                weight=2 * ERROR,
            ): 1
        },
        proven_by=r"(?i)(with|requires|expects) uniform .*dtype",
    ),
    Cause(
        id="not-compute-bound",
        family="cost",
        summary=(
            "The step's time does not go to large products or convolutions, so 16 bits save "
            "little and the casts and the scaler's checks cost more."
        ),
        fix=(
            "Measure it with `ampsuite audit`. Use a larger batch, with sizes that are multiples "
            "of 8, and remove waits for data and `.item()`; or stay in fp32."
        ),
        tell_apart=(
            "Doubling the batch barely changes the time of a step. From the A100 on, fp32 "
            "convolutions already use tensor cores, as TF32."
        ),
        symptoms={signs.NOT_FASTER: 1},
        mild=True,
    ),
    Cause(
        id="cast-copies",
        family="cost",
        summary=(
            "Autocast keeps the fp32 weights and adds a 16-bit copy of each. Only activations "
            "shrink, and with a small batch the copies outweigh that."
        ),
        fix=(
            "Measure it with `ampsuite audit`. Expect a saving only where activations dominate; "
            "for inference, cast the model itself to 16 bits."
        ),
        tell_apart=(
            "`torch.cuda.max_memory_allocated()` exceeds fp32's by at most half the weights' "
            "size, and the gap turns into a saving as the batch grows."
        ),
        symptoms={signs.MORE_MEMORY: 1},
        mild=True,
    ),
)
