"""Which device a run uses, and how many workers go on it. Imports no torch: it asks a child."""

import contextlib
import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ampsuite.common.paths import child_environment
from ampsuite.common.processes import run_child
from ampsuite.errors import UserError

# A worker sees only its own GPU; these variables tell it of the others, and of their mode.
ALL_GPUS = "AMPSUITE_ALL_GPUS"
_EXCLUSIVE = "AMPSUITE_EXCLUSIVE_GPUS"

_WORKER_MB = 2048  # of the host's memory, and of the GPU's
_MAX_WORKERS_A_GPU = 4
_MAX_WORKERS = 8  # beyond this, importing torch once more costs more than the worker saves
_PROBE_SECONDS = 300
_OLD_DRIVER = re.compile("driver on your system is too old|driver version is insufficient")
_AMD_DRIVER = Path("/dev/kfd")


class DriverTooOldError(UserError):
    """This host cannot use this build of torch, which is a fact for the record."""

    def __init__(self, gpus: list[str]) -> None:
        self.gpus = list(dict.fromkeys(gpus))
        self.driver = next(iter(ask_the_driver("driver_version")), None)
        super().__init__(
            f"the NVIDIA driver of this host's {' and '.join(self.gpus)}, "
            f"{self.driver or 'of unknown version'}, is too old for this build of torch. "
            "Update it, install a build for an older CUDA, or pass --device cpu."
        )


@dataclass(frozen=True)
class FoundGpu:
    selector: str  # its entry in CUDA_VISIBLE_DEVICES
    name: str
    free_mb: int
    refusal: str = ""  # why torch cannot open it


@dataclass(frozen=True)
class GpuSurvey:
    """What torch makes of this host's GPUs."""

    cuda_build: bool
    gpus: list[FoundGpu] = field(default_factory=list)
    complaint: str = ""  # why it sees none
    rocm: bool = False  # such a build calls AMD's GPUs "cuda" too


@dataclass(frozen=True)
class Placement:
    """Where a run goes: the device, and the GPUs among which its workers are spread."""

    device: str
    gpus: list[FoundGpu] = field(default_factory=list)  # all of one type
    other_types: list[list[FoundGpu]] = field(default_factory=list)  # each gets a run of its own
    exclusive: bool = False  # a GPU admits one process at a time
    remarks: list[str] = field(default_factory=list)  # for the summary

    def workers(self, cores: int, free_mb: int) -> int:
        count = min(cores, free_mb // _WORKER_MB)
        if self.gpus:
            room = min(gpu.free_mb for gpu in self.gpus) // _WORKER_MB
            per_gpu = 1 if self.exclusive else max(1, min(room, _MAX_WORKERS_A_GPU))
            count = min(count, len(self.gpus) * per_gpu)
        return max(1, min(count, max(_MAX_WORKERS, len(self.gpus))))

    def variables(self, worker: int) -> dict[str, str]:
        if not self.gpus:
            return {}
        return {
            "CUDA_VISIBLE_DEVICES": self.gpus[worker % len(self.gpus)].selector,
            ALL_GPUS: selectors(self.gpus),
            _EXCLUSIVE: "1" if self.exclusive else "",
        }


def gpus_are_exclusive() -> bool:
    """In a worker."""
    return bool(os.environ.get(_EXCLUSIVE))


def selectors(gpus: list[FoundGpu]) -> str:
    return ",".join(gpu.selector for gpu in gpus)


def place(requested: str) -> Placement:
    """Chooses the device. `requested` is "auto", "cpu" or "cuda".

    "auto" falls back to the CPU only if the host has no GPU, or hides it on purpose. A GPU that
    torch cannot use is an error, or a green run would pass for a test of that GPU.
    """
    if requested == "cpu":
        return Placement("cpu")
    if requested == "auto" and sys.platform == "darwin":
        return _on_the_cpu("ampsuite does not support a Mac's GPU: MPS was not tested")
    if requested == "auto" and not _has_driver():
        return _on_the_cpu("this host has no NVIDIA or AMD driver")
    if requested == "auto" and (hidden := _hidden_by()):
        return _on_the_cpu(f"{hidden} hides the GPUs")
    survey = survey_gpus()
    if any(not gpu.refusal for gpu in survey.gpus):
        return _on_gpus(survey.gpus)
    reason = survey.gpus[0].refusal if survey.gpus else survey.complaint
    listed = [gpu.name for gpu in survey.gpus] or ask_the_driver("name")
    if listed and _OLD_DRIVER.search(reason):
        raise DriverTooOldError(listed)
    if requested == "cuda":
        raise UserError(f"--device cuda: torch finds no CUDA GPU that it can use: {reason}")
    if not survey.cuda_build:
        return _on_the_cpu(reason)
    if hidden := _hidden_by():  # by HIP_VISIBLE_DEVICES, which the survey has since taken over
        return _on_the_cpu(f"{hidden} hides the GPUs")
    if survey.rocm and not listed and _AMD_DRIVER.exists():
        listed = ["AMD GPU"]
    if listed:
        raise UserError(
            f"this host's {listed[0]} cannot be used by torch: {reason}. "
            "Fix that, or pass --device cpu to run without it."
        )
    return _on_the_cpu(f"neither torch nor nvidia-smi finds a GPU ({reason})")


def _on_the_cpu(reason: str) -> Placement:
    return Placement("cpu", remarks=[f"on the CPU, since {reason}"])


def _on_gpus(found: list[FoundGpu]) -> Placement:
    by_type: dict[str, list[FoundGpu]] = {}
    for gpu in found:
        if not gpu.refusal:
            by_type.setdefault(gpu.name, []).append(gpu)
    refused = [gpu for gpu in found if gpu.refusal]
    for gpu in refused:
        if gpu.name not in by_type:  # or that type would go missing from a green run
            raise UserError(
                f"this host's {gpu.name} cannot be used by torch: {gpu.refusal}. "
                "Fix that, leave it out of CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )
    remarks = [f"GPU {gpu.selector} was left out: {gpu.refusal}" for gpu in refused]
    # nvidia-smi and CUDA number the GPUs differently, so one such GPU makes it hold for all.
    exclusive = any("exclusive" in mode.lower() for mode in ask_the_driver("compute_mode"))
    if exclusive:
        remarks.append(
            "exclusive-process mode: one worker a GPU, and two-rank scenarios on the CPU"
        )
    first, *others = by_type.values()
    return Placement("cuda", first, others, exclusive, remarks)


def host_resources() -> tuple[int, int]:
    """The cores that this process may use, and the free memory in MB."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1, psutil.virtual_memory().available // 2**20


def _has_driver() -> bool:
    """Spares a machine without a GPU the seconds that asking torch takes."""
    if _AMD_DRIVER.exists():
        return True
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if "rocm" in importlib.metadata.version("torch"):  # Windows and WSL have no such file
            return True
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return shutil.which("nvidia-smi") is not None
    return True


def _hidden_by() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    on_purpose = visible is not None and visible.strip().lower() in ("", "-1", "none", "nodevfiles")
    return f"CUDA_VISIBLE_DEVICES={visible!r}" if on_purpose else None


def ask_the_driver(query: str) -> list[str]:
    """nvidia-smi's answer for each GPU, or none."""
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader"]
    answer = run_child(command, os.environ, seconds=60)
    return answer.output.strip().splitlines() if answer.status == 0 else []


def survey_gpus() -> GpuSurvey:
    # CUDA reads CUDA_VISIBLE_DEVICES once, so no process that is yet to be pinned may touch it.
    command = [sys.executable, "-m", "ampsuite.runner.gpu_probe"]
    probe = run_child(command, child_environment(), seconds=_PROBE_SECONDS)
    if probe.status != 0:
        raise UserError(
            f"torch could not be asked for its GPUs: it {probe.ending} ({probe.last_line}). "
            "--device cpu does not ask."
        )
    answer = json.loads(probe.output.splitlines()[-1])
    if answer["rocm"] and "HIP_VISIBLE_DEVICES" in os.environ:
        # ROCm reads either, but this one would override the GPU that each worker is pinned to.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.pop("HIP_VISIBLE_DEVICES")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(len(answer["gpus"])))
    gpus = [FoundGpu(n.strip(), *gpu) for n, gpu in zip(names, answer["gpus"], strict=False)]
    return GpuSurvey(answer["cuda_build"], gpus, answer["complaint"], answer["rocm"])
