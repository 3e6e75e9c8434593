"""One comparison: a sample, a way to run it with its reference, and the dtypes."""

from dataclasses import dataclass

import torch

from ampsuite.compat.tensors import DTYPES
from ampsuite.sweep.subjects.model import Sample

SHORT = {dtype: name for name, dtype in DTYPES.items()}


def other_half(dtype: torch.dtype | None) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float16 else torch.float16


@dataclass(frozen=True)
class Transform:
    """Source text. `tried` and `reference` are callables that take the operands."""

    name: str
    family: str = ""  # transforms that share their machinery, and so their bugs
    tried: str = "net"
    reference: str = "net"
    setup: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    backward: tuple[str, ...] = ("if loss.requires_grad: loss.backward()",)
    gradients: str = "[t.grad for t in (*inputs, *net.parameters())]"
    whole: tuple[str, ...] = ()  # the body of `run`, where it is no call under autocast
    around: tuple[str, ...] = ()  # lines after `run`, which may wrap it
    region: str = "region(amp)"
    composes: tuple[str, ...] = ()  # families; what they show alone is not looked for again
    cause: str = ""  # of whatever it finds, if its reference differs in that alone
    workarounds: tuple[
        tuple[str, str], ...
    ] = ()  # causes, each with a `tried` that does without it
    against_fp32: bool = False  # the reference has fp32 operands and no autocast
    controlled: bool = True  # it means something without autocast, which is then its control
    emulated: bool = False
    compiles: bool = False  # dynamo has to forget it afterwards
    rounds: bool = False  # to 16 bits by design, even where the reference does not


EAGER = Transform("", against_fp32=True, controlled=False)


@dataclass(frozen=True)
class Earlier:
    """A call of the same thing before the one that is compared."""

    name: str
    lines: tuple[str, ...]
    inside: bool  # in the same autocast region


@dataclass(frozen=True)
class SweepTrial:
    sample: Sample
    transform: Transform
    device: str
    amp: torch.dtype | None  # None: no autocast around the call
    dtypes: tuple[torch.dtype, ...]  # of the floating operands
    training: bool = True  # else in eval mode, without gradients
    earlier: Earlier | None = None
    backward_inside: bool = False  # in the autocast region, which torch advises against

    @property
    def fp32(self) -> tuple[torch.dtype, ...]:
        return (torch.float32,) * len(self.dtypes)

    @property
    def setting(self) -> str:
        parts = [
            self.transform.name,
            f"{SHORT[self.amp]} autocast" if self.amp else "",
            f"{'/'.join(dict.fromkeys(SHORT[each] for each in self.dtypes))} inputs",
            "" if self.training else "eval",
            self.earlier.name if self.earlier else "",
        ]
        return ", ".join(filter(None, parts))
