"""What the doctor needs to know of training frameworks and sharding. None is imported here."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch

# The modules from which each framework calls the scaler, autograd and the optimizer.
_TRAINING_MODULES = {
    "Lightning": ("lightning.pytorch.trainer", "pytorch_lightning.trainer"),
    "Fabric": ("lightning.fabric", "lightning_fabric"),
    "Trainer": ("transformers.trainer",),
    "Accelerate": ("accelerate.accelerator", "accelerate.optimizer"),
}


def calling_framework() -> str:
    """The outermost training framework on the stack, if any: the Trainer calls Accelerate."""
    found = ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        found = next((k for k, v in _TRAINING_MODULES.items() if module.startswith(v)), found)
    return found


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor. Reading it starts no collective."""
    return getattr(tensor, "_local_tensor", tensor)


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP frees a gathered weight's memory and keeps its shape. Reading it ends the process."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return False
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return not storage.nbytes()


def policies(model: torch.nn.Module) -> Iterator[tuple[str, torch.dtype | None]]:
    """Each library that wraps a part of the model, and the dtype that it computes in."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            yield "FSDP2", type(module)._get_fsdp_state(module)._mp_policy.param_dtype
        elif isinstance(module, fsdp_wrapper() or ()):
            yield "FSDP", getattr(module.mixed_precision, "param_dtype", None)
        elif isinstance(module, deepspeed_engine() or ()):
            narrow = torch.bfloat16 if module.bfloat16_enabled() else None
            yield "DeepSpeed", torch.float16 if module.fp16_enabled() else narrow


def fsdp_wrapper() -> Any:
    """FSDP's class, if the script has imported it."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)


def deepspeed_engine() -> Any:
    """The engine's class, if the script has imported it."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def loss_scale(engine: Any) -> float | None:
    scale = getattr(engine.optimizer, "loss_scale", None) if engine.fp16_enabled() else None
    return None if scale is None else float(scale)


def optimizer_of(engine: Any) -> Any:
    return getattr(engine, "basic_optimizer", None) or engine.optimizer
