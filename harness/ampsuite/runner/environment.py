"""Describes the environment for the record, and says what is wrong with a broken one."""

import contextlib
import dataclasses
import importlib
import importlib.metadata
import platform
from collections.abc import Iterable

from packaging.version import Version

from ampsuite.common.gpus import (
    ANY_PROFILE,
    CUDA_RULES,
    cpu_info,
    holds_kernels,
    native_on_the_cpu,
    native_precisions,
)
from ampsuite.common.releases import RELEASES
from ampsuite.errors import UserError
from ampsuite.results.records.schema import Environment, Gpu
from ampsuite.runner.machine import ask_the_driver

_CPU_ID = ("cpu family|CPU implementer", "model|CPU part")  # /proc/cpuinfo's keys: x86's or Arm's


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_host(device: str) -> Environment:
    """What is known without importing torch."""
    return Environment(
        torch=installed("torch") or "unknown",
        device=device,
        python=platform.python_version(),
        torchvision=installed("torchvision"),
        torchaudio=installed("torchaudio"),
        os=f"{platform.system()} {platform.machine()}",
        cpu=cpu_info("model name") or platform.processor() or platform.machine(),
        cpu_native=native_on_the_cpu(),
        cpu_id="-".join(filter(None, map(cpu_info, _CPU_ID))) or None,
    )


def describe_environment(device: str) -> Environment:
    import torch

    from ampsuite.compat.cuda import arch_flags

    flags, gpu, cudnn = arch_flags(), None, None
    if device == "cuda":
        properties = torch.cuda.get_device_properties(0)
        if torch.version.hip:  # NVIDIA's table says nothing of an AMD GPU
            gpu = Gpu(properties.name, getattr(properties, "gcnArchName", "").partition(":")[0])
        else:
            gpu = _gpu(properties.name, (properties.major, properties.minor), flags)
        gpu = dataclasses.replace(
            gpu,
            memory_mb=properties.total_memory // 2**20,
            driver=next(iter(ask_the_driver("driver_version")), None),
        )
        # Newer releases raise here for a GPU that their cuDNN has dropped.
        with contextlib.suppress(RuntimeError):
            cudnn = str(torch.backends.cudnn.version() or "") or None
    return dataclasses.replace(
        describe_host(device),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        cudnn=cudnn,
        arch_flags=flags,
        gpu=gpu,
    )


def with_profile(environment: Environment, profile: str) -> Environment:
    kind = ANY_PROFILE[profile]
    gpu = _gpu(
        kind.name, kind.capability, None if profile == CUDA_RULES else environment.arch_flags
    )
    return dataclasses.replace(
        environment, device=profile, gpu=dataclasses.replace(gpu, emulated=True)
    )


def missing_kernels(environment: Environment) -> str | None:
    gpu = environment.gpu
    if gpu is None or gpu.kernels is not False:
        return None
    return (
        f"torch {environment.torch} holds no kernels for the {gpu.name} (capability "
        f"{gpu.capability}), only for {' '.join(environment.arch_flags or [])}. "
        "Install a release or a CUDA build that does."
    )


def import_problem(libraries: Iterable[str]) -> str | None:
    """Why torch, or one of its libraries that is installed, cannot be imported."""
    for name in ("torch", *sorted(libraries)):
        try:
            importlib.import_module(name)
        except Exception as error:
            if name != "torch" and isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if name == "torch":
                return f"torch cannot be imported ({reason})"
            return f"{name} {installed(name)} cannot be imported ({reason}). {matching_versions()}"
    return None


def require_torch() -> None:
    if problem := import_problem([]):
        raise UserError(problem)


def matching_versions() -> str:
    torch = Version(installed("torch") or "0")
    for release in RELEASES:
        if Version(release.torch).release[:2] == torch.release[:2]:
            packages = [
                f"torch=={release.torch}",
                f"torchvision=={release.torchvision}",
                f"torchaudio=={release.torchaudio}",
                *(f"'{each}'" for each in release.also_needs),
            ]
            return f"These match: pip install {' '.join(packages)}"
    return f"Install all three together: pip install torch=={torch.public} torchvision torchaudio"


def _gpu(name: str, capability: tuple[int, int], flags: list[str] | None) -> Gpu:
    return Gpu(
        name,
        "{}.{}".format(*capability),
        kernels=holds_kernels(flags, capability) if flags else None,
        native=native_precisions(capability),
    )
