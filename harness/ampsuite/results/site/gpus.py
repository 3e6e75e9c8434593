"""GPU support: which torch builds have kernels for a GPU, and its native precisions."""

import re
from dataclasses import dataclass, field

from ampsuite.common.gpus import PROFILES, holds_kernels, native_precisions
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.site.addresses import slug
from ampsuite.results.site.wording import release_of, spans

# Common NVIDIA models by compute capability, which is all that kernels and precisions depend on.
_MODELS = {
    (3, 7): ["K80"],
    (5, 2): ["M40", "M60", "GTX 970", "GTX 980"],
    (6, 0): ["P100"],
    (6, 1): ["P4", "P40", "GTX 1050", "GTX 1060", "GTX 1070", "GTX 1080", "Titan Xp"],
    (7, 0): ["V100", "Titan V"],
    (7, 5): ["T4", "GTX 1650", "GTX 1660", "RTX 2060", "RTX 2070", "RTX 2080", "Titan RTX"],
    (8, 0): ["A100", "A800", "A30"],
    (8, 6): [
        *("A10", "A10G", "A40", "RTX A4000", "RTX A5000", "RTX A6000"),
        *("RTX 3050", "RTX 3060", "RTX 3070", "RTX 3080", "RTX 3090"),
    ],
    (8, 9): [
        *("L4", "L20", "L40", "L40S", "RTX 6000 Ada"),
        *("RTX 4050", "RTX 4060", "RTX 4070", "RTX 4080", "RTX 4090"),
    ],
    (9, 0): ["H100", "H200", "H800", "H20", "GH200"],
    (10, 0): ["B200", "GB200"],
    (12, 0): ["RTX 5060", "RTX 5070", "RTX 5080", "RTX 5090", "RTX PRO 6000"],
}


@dataclass
class GpuRow:
    models: list[str]
    capability: str
    native: list[str]
    emulated: bool  # it is worked out from the capability, and no such GPU ran
    kernels: dict[str, bool | None] = field(default_factory=dict)  # by torch version

    @property
    def anchor(self) -> str:
        name = f"capability {self.capability}" if self.emulated else self.models[0]
        return slug(name.lower().replace(" ", "-"))

    @property
    def search_names(self) -> list[str]:
        """A real GPU's long name is known by its first word with a digit, such as "A100"."""
        short = [] if self.emulated else re.findall(r"[A-Za-z]*\d\w*", self.models[0])[:1]
        return short or self.models

    @property
    def precision_advice(self) -> str:
        if "bf16" in self.native:
            return "It has native fp16 and bf16. bf16 needs no loss scaling."
        if "fp16" in self.native:
            advice = "It has native fp16 and no native bf16, so use fp16 with a `GradScaler`."
            is_pascal = self.capability.startswith("6.")
            return advice + " It has no Tensor Cores, so fp16 may well be no faster." * is_pascal
        return "It has neither native fp16 nor bf16, so use fp32." if self.native else ""

    @property
    def kernel_advice(self) -> str:
        releases = {release_of(build): has for build, has in self.kernels.items()}
        sentences = []
        for wanted, words in ((True, "has kernels"), (False, "has no kernels")):
            if inside := spans({r for r, has in releases.items() if has is wanted}, releases):
                sentences.append(f"The wheel {words} for it in torch {inside}.")
        return " ".join(sentences) or "These runs had no CUDA build of torch to check."


@dataclass(frozen=True)
class GpuSupport:
    builds: dict[str, list[str] | None]  # torch version -> the architectures in its wheel
    rows: list[GpuRow]  # real GPUs first


def build_gpu_support(timelines: list[Timeline]) -> GpuSupport:
    """Even on a CPU, a CUDA build lists its architectures, and those answer for any GPU."""
    environments = [
        timeline.environment
        for timeline in sorted(timelines, key=version_order)
        if timeline.results or timeline.environment.gpu or timeline.environment.arch_flags
    ]
    builds: dict[str, list[str] | None] = {}
    for environment in environments:
        builds[environment.torch] = environment.arch_flags or builds.get(environment.torch)
    emulated = {
        capability: GpuRow(
            models,
            "{}.{}".format(*capability),
            native_precisions(capability),
            emulated=True,
            kernels={v: holds_kernels(f, capability) if f else None for v, f in builds.items()},
        )
        for capability, models in _MODELS.items()
    }
    real: dict[str, GpuRow] = {}
    for environment in environments:
        if (gpu := environment.gpu) and not gpu.emulated:
            row = real.setdefault(gpu.name, GpuRow([gpu.name], gpu.capability, gpu.native, False))
        elif gpu and environment.device in PROFILES:
            row = emulated[PROFILES[environment.device].capability]
        else:
            continue
        if gpu.kernels is not None or environment.torch not in row.kernels:
            row.kernels[environment.torch] = gpu.kernels
    return GpuSupport(builds, [*real.values(), *emulated.values()])
