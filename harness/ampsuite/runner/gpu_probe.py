"""Prints, as JSON, what torch makes of this host's GPUs. `machine` runs it as a child."""

import json
import warnings
from typing import Any

import torch

from ampsuite.runner.observe import is_out_of_memory, lost_the_gpu


def _first_line(complaint: object) -> str:
    return str(complaint).strip().partition("\n")[0][:300].rstrip(".")


def _gpu(index: int) -> tuple[str, int, str]:
    """Its name, its free memory in MB, and why it cannot be opened."""
    gpu = torch.cuda.get_device_properties(index)
    try:
        return gpu.name, torch.cuda.mem_get_info(index)[0] // 2**20, ""
    except RuntimeError as error:
        # Any other error is a wheel without kernels for it, which the run puts on record.
        unusable = lost_the_gpu(error) or is_out_of_memory(error)
        return gpu.name, gpu.total_memory // 2**20, _first_line(error) if unusable else ""


def survey() -> dict[str, Any]:
    gpus, complaint = [], "it sees no GPU"
    cuda_build = bool(torch.version.cuda or torch.version.hip)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                gpus = [_gpu(index) for index in range(torch.cuda.device_count())]
            else:
                torch.cuda.init()  # raises the reason that is_available() keeps to itself
        except Exception as error:
            complaint = _first_line(caught[0].message if caught else error)
    if not cuda_build:
        complaint = f"torch {torch.__version__} is a build without CUDA"
    rocm = bool(torch.version.hip)
    return {"cuda_build": cuda_build, "gpus": gpus, "complaint": complaint, "rocm": rocm}


if __name__ == "__main__":
    print(json.dumps(survey()))
