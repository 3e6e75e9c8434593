"""What an audit finds. Plain data: it needs no torch, so another environment can show it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ampsuite.diagnose.audit.locations import CodeLine
from ampsuite.errors import UserError

if TYPE_CHECKING:
    import torch

PRECISIONS = ("fp16", "bf16")
LARGEST = {"fp16": 65504.0, "bf16": 3.3895313892515355e38}

# In the order in which they are looked for.
Fault = Literal[
    "unavailable",
    "fp16-weights",
    "lost-updates",
    "raises",
    "overflow",
    "coarse-targets",
    "loss",
    "outputs",
    "backward-overflow",
    "lost-gradients",
    "gradients",
]
SearchEnd = Literal["finished", "timed-out", "interrupted"]


def checked_precisions(asked: str | Sequence[str]) -> list[str]:
    options = [asked] if isinstance(asked, str) else asked
    names = [part.strip().lower() for option in options for part in str(option).split(",")]
    if not names or not set(names) <= set(PRECISIONS):
        raise UserError(f"unknown precision {','.join(names)!r}; choose from fp16, bf16")
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Fp32Plan:
    """What runs in fp32: whole modules, single lines of functional code, and weights."""

    keep_in_fp32: list[str] = field(default_factory=list)
    lines: list[CodeLine] = field(default_factory=list)
    fp32_weights: bool = False  # the layers that train get fp32 weights

    def __bool__(self) -> bool:
        return bool(self.keep_in_fp32 or self.lines or self.fp32_weights)

    def apply(self, model: "torch.nn.Module") -> contextlib.ExitStack:
        """Changes the model in place. What it returns undoes that, on `close()` or in a `with`."""
        from ampsuite.diagnose.audit.apply import apply_plan

        return apply_plan(model, self.keep_in_fp32, self.lines, self.fp32_weights)


@dataclass(frozen=True)
class Overflow:
    """A kernel that made inf or NaN out of numbers."""

    op: str
    at: CodeLine
    backward: bool
    after: str | None  # the layer that had finished last


@dataclass(frozen=True)
class Excess:
    """A gradient's error that the noise of training does not cover. Both are over its norm."""

    name: str | None  # of a weight; None for all of them together
    error: float
    allowed: float


@dataclass(frozen=True)
class Comparison:
    """How far a 16-bit pass is from the fp32 reference, on the worst batch. Errors are relative."""

    fault: Fault | None
    loss: float | None = None
    fp32_loss: float | None = None
    loss_error: float | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    gradient_noise: float | None = None  # how much the fp32 gradient differs between batches
    excess: Excess | None = None  # the worst, for the fault `gradients`
    loss_scale: float = 1.0
    lost_gradients: list[str] = field(default_factory=list)  # the weights' names
    target_rounding: float = 0.0  # what 16 bits do to a regression's targets, over their spread
    raised: str | None = None
    raised_at: CodeLine | None = None


@dataclass(frozen=True)
class LayerRange:
    name: str
    kind: str
    peak: float  # in its own 16-bit tensors; for a layer that is kept, in fp32
    headroom: float | None  # the dtype's largest number over `peak`; None if it has no 16-bit work
    error: float | None  # of its output, as the model stands
    planned_error: float | None
    gradient_peak: float | None
    underflow: float | None  # the share of the gradients at its output that are lost unscaled


@dataclass(frozen=True)
class GradientRange:
    underflow_unscaled: float  # the share of the values in 16-bit gradients that become zero
    underflow_scaled: float  # at `highest_scale`
    lowest_scale: float | None = None  # both ends were run. None where no scale is in use.
    highest_scale: float | None = None


@dataclass(frozen=True)
class LostUpdates:
    """What 16-bit weights lose of one optimizer step."""

    share: float  # of the weights that the step moves in fp32, those that stay as they were
    by_weight: dict[str, float]
    progress_lost: float  # of the fall in the loss that the step brings in fp32; inf if not finite
    actual: bool  # True for weights that are 16-bit; False for what fp32 weights would lose
    assumed_lr: float | None = None  # AdamW's, if no optimizer was given


@dataclass(frozen=True)
class OddShape:
    module: str | None
    op: str
    sizes: list[int]  # of which at least one is no multiple of 8
    share: float  # of the step's arithmetic


@dataclass(frozen=True)
class StepTime:
    fp32_seconds: float
    seconds: float
    ratio: float
    low: float
    high: float
    verdict: str
    pairs: int


@dataclass(frozen=True)
class StepCost:
    native: bool | None  # whether this hardware computes in the dtype; None if that is not known
    tensor_cores: bool | None
    share_in_16_bits: float  # of the arithmetic in matrix products, convolutions and attention
    casts: int
    cast_bytes: int
    cast_share: float  # of all the bytes that the step's kernels write
    weight_copy_bytes: int
    odd_shapes: list[OddShape]
    time: StepTime | None = None
    fp32_peak_bytes: int | None = None  # on top of the weights
    peak_bytes: int | None = None
    not_measured: Literal["not-asked", "emulated", "no-plan", "no-fp32", "too-slow"] | None = None


@dataclass(frozen=True)
class PrecisionAudit:
    """The verdict for one precision, with the plan and the figures behind it."""

    name: str
    before: Comparison  # as the model stands
    search: SearchEnd = "finished"  # unless it is, a plan or a smaller one may have been missed
    plan: Fp32Plan = field(default_factory=Fp32Plan)
    after: Comparison | None = None  # under the plan; None if none is needed, or none works
    narrower: Fp32Plan | None = None  # also proved: with lines in the place of whole modules
    at_the_brink: list[str] = field(default_factory=list)  # kept, though they only just fit
    code: str = ""  # what `apply` does, in plain torch
    overflows: list[Overflow] = field(default_factory=list)
    scale_below_one: float | None = None  # a loss scale at which it works with no plan
    layers: list[LayerRange] = field(default_factory=list)
    error_grows_at: str | None = None
    gradients: GradientRange | None = None
    updates: LostUpdates | None = None
    cost: StepCost | None = None
    other_dtype_ran: bool = False  # the code itself casts to the other 16-bit dtype
    widened_kernels: bool = False  # large products were summed in fp32 and rounded, for speed
    passes: int = 0  # over each batch, timing aside

    @property
    def safe(self) -> bool:
        """As the model stands."""
        return self.before.fault is None

    @property
    def keep_in_fp32(self) -> list[str]:
        return self.plan.keep_in_fp32

    @property
    def lines(self) -> list[CodeLine]:
        return self.plan.lines

    @property
    def plan_works(self) -> bool:
        return self.safe or self.after is not None

    def apply(self, model: "torch.nn.Module") -> contextlib.ExitStack:
        if not self.plan_works:
            raise ValueError(f"no plan was found that makes this model safe in {self.name}")
        return self.plan.apply(model)
