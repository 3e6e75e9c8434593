"""What is known of a run before it starts, and so can be folded into its script."""

from dataclasses import dataclass

from ampsuite.common.gpus import GpuType

CPU_SCALER = "2.3"  # the first release with a GradScaler, and fp16, for the CPU


@dataclass(frozen=True)
class Setting:
    release: str  # whose spellings the script uses
    device: str | None = None  # None: a GPU if there is one
    variant: str = ""
    steps: int = 32
    trains: bool = True  # else the form makes checks
    ranks: bool = False
    card: GpuType | None = None  # the profile that answers questions about the GPU
    any_gpu: bool = False  # a real GPU answers them, if there is one
    shows_weights: bool = False  # the failure is seen in how far the weights moved
    shim: bool = False  # brings the CPU a scaler, on a release that has none
    precision: str = ""
