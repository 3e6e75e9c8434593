"""GPU against torch build: kernels in the wheel, and native precisions."""

from dataclasses import dataclass, field

from ampsuite.common.gpus import CUDA_RULES, PROFILES, holds_kernels, native_precisions
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.site.addresses import slug


@dataclass
class GpuRow:
    name: str
    capability: str
    native: list[str]
    emulated: bool
    kernels: dict[str, bool | None] = field(default_factory=dict)  # by torch version

    @property
    def anchor(self) -> str:
        return slug(f"{self.name}{' emulated' * self.emulated}".lower().replace(" ", "-"))


@dataclass(frozen=True)
class GpuSupport:
    builds: dict[str, list[str] | None]  # torch version -> the architectures in its wheel
    cards: list[GpuRow]


def build_gpu_support(columns: list[Timeline]) -> GpuSupport:
    """A CPU run of a CUDA build lists the wheel's architectures, which answers for each profile."""
    builds: dict[str, list[str] | None] = {}
    cards = {
        (True, key): GpuRow(
            card.name, "{}.{}".format(*card.capability), native_precisions(card.capability), True
        )
        for key, card in PROFILES.items()
    }
    environments = [
        column.environment
        for column in sorted(columns, key=version_order)
        if column.results or column.environment.gpu or column.environment.arch_flags
    ]
    for environment in environments:
        builds[environment.torch] = environment.arch_flags or builds.get(environment.torch)
    for version, flags in builds.items():
        for key, card in PROFILES.items():
            known = holds_kernels(flags, card.capability) if flags else None
            cards[True, key].kernels[version] = known
    for environment in environments:
        if (gpu := environment.gpu) and environment.device != CUDA_RULES:
            row = cards.setdefault(
                (gpu.emulated, environment.device if gpu.emulated else gpu.name),
                GpuRow(gpu.name, gpu.capability, gpu.native, gpu.emulated),
            )
            if gpu.kernels is not None or environment.torch not in row.kernels:
                row.kernels[environment.torch] = gpu.kernels
    return GpuSupport(builds, sorted(cards.values(), key=lambda row: row.emulated))
