"""How a module is kept in fp32. The audit prints all that follows, for users to paste."""

import contextlib
import functools
from typing import Any

import torch


def widen(x: Any, devices: set[str]) -> Any:
    if isinstance(x, torch.Tensor):
        devices.add(x.device.type)
        return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    if type(x) is dict:
        return {key: widen(item, devices) for key, item in x.items()}
    if type(x) in (tuple, list):
        return type(x)(widen(item, devices) for item in x)
    return x._make(widen(tuple(x), devices)) if hasattr(x, "_make") else x


def in_fp32(layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    devices = {each.device.type for each in (*layer.parameters(), *layer.buffers())}
    args, kwargs = widen((args, kwargs), devices)
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        return forward(*args, **kwargs)


def keep_in_fp32(layer: Any) -> Any:
    forward = functools.partial(in_fp32, layer, layer.forward)
    vars(forward)["__wrapped__"] = layer.forward
    vars(layer).update(forward=forward)
    vars(layer).update(_replicate_for_data_parallel=functools.partial(replica_of, layer))
    return layer


def replica_of(layer: Any) -> Any:  # a DataParallel replica must run its own weights
    replica = type(layer)._replicate_for_data_parallel(layer)
    vars(replica).pop("forward", None)
    return keep_in_fp32(replica)
