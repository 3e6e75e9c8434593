"""What an audit finds. Plain data: it needs no torch, so another environment can show it."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ampsuite.errors import UserError

if TYPE_CHECKING:
    import torch

PRECISIONS = ("fp16", "bf16")
LARGEST = {"fp16": 65504.0, "bf16": 3.3895313892515355e38}
LOSS_TOLERANCE = 0.01

# In the order in which they are looked for.
Fault = Literal[
    "unavailable",
    "raises",
    "overflow",
    "loss",
    "outputs",
    "coarse-targets",
    "backward-overflow",
    "lost-gradients",
    "gradients",
]


def checked_precisions(asked: str | Sequence[str]) -> list[str]:
    options = [asked] if isinstance(asked, str) else asked
    names = [part.strip().lower() for option in options for part in str(option).split(",")]
    if not names or not set(names) <= set(PRECISIONS):
        raise UserError(f"unknown precision {','.join(names)!r}; choose from fp16, bf16")
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class CodeLine:
    module: str | None  # the innermost that was running; None outside the model
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Fp32Plan:
    """What runs in fp32: whole modules, and single lines of functional code."""

    keep_in_fp32: list[str] = field(default_factory=list)
    lines: list[CodeLine] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.keep_in_fp32 or self.lines)

    def apply(self, model: "torch.nn.Module") -> contextlib.ExitStack:
        """Changes the model in place. What it returns undoes that, on `close()` or in a `with`."""
        from ampsuite.diagnose.audit.keeping import apply_plan

        return apply_plan(model, self)


@dataclass(frozen=True)
class Overflow:
    """A kernel that made inf or NaN out of numbers."""

    op: str
    at: CodeLine
    backward: bool
    after: str | None  # the layer that had finished last


@dataclass(frozen=True)
class Closeness:
    """How far a 16-bit pass is from its twin, on the worst batch. Errors are relative."""

    fault: Fault | None
    loss: float | None = None
    twin_loss: float | None = None
    loss_error: float | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    loss_scale: float = 1.0
    lost_gradients: list[str] = field(default_factory=list)  # the weights' names
    target_rounding: float = 0.0  # what 16 bits do to a regression's targets, over their spread
    raised: str | None = None
    raised_at: CodeLine | None = None


@dataclass(frozen=True)
class LayerRange:
    name: str
    kind: str
    peak: float  # in its own 16-bit tensors; for a layer that is kept, in its twin's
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
    """The share of one optimizer step that would leave 16-bit weights as they were."""

    share: float
    by_weight: dict[str, float]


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
    not_measured: Literal["not-asked", "emulated", "no-plan", "too-slow"] | None = None


@dataclass(frozen=True)
class PrecisionAudit:
    name: str
    before: Closeness
    plan: Fp32Plan = field(default_factory=Fp32Plan)
    after: Closeness | None = None  # under the plan; None if none is needed, or none works
    narrower: Fp32Plan | None = None  # also proved: with lines in the place of whole modules
    at_the_brink: list[str] = field(default_factory=list)  # kept, though they only just fit
    minimal: bool = True  # False if the search ran out of trials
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
    held_by_luck: bool = False  # `before` fails only once its rounding errors are redrawn

    @property
    def safe(self) -> bool:
        """As the model stands."""
        return self.before.fault is None

    @property
    def keep_in_fp32(self) -> list[str]:
        return self.plan.keep_in_fp32

    @property
    def plan_works(self) -> bool:
        return self.safe or self.after is not None

    def apply(self, model: "torch.nn.Module") -> contextlib.ExitStack:
        if not self.plan_works:
            raise ValueError(f"no plan makes this model safe in {self.name}")
        return self.plan.apply(model)


@dataclass(frozen=True, repr=False)
class AuditReport:
    model: str
    torch: str
    device: str
    evidence: Literal["gpu", "cpu", "emulated"]
    batches: int
    has_loss: bool
    has_backward: bool
    weight_dtypes: list[str]
    twin_passes: int
    precisions: dict[str, PrecisionAudit]

    @property
    def safe(self) -> bool:
        return all(each.safe for each in self.precisions.values())

    def __getitem__(self, precision: str) -> PrecisionAudit:
        return self.precisions[precision]

    def __repr__(self) -> str:
        from ampsuite.diagnose.audit.text import as_text

        return as_text(self)

    def to_json(self) -> dict[str, Any]:
        from ampsuite.diagnose.audit import wording

        data = dataclasses.asdict(self)
        for name, found in self.precisions.items():
            details = data["precisions"][name]
            data["precisions"][name] = {
                "safe": found.safe,
                "verdict": wording.verdict(found),
                **details.pop("plan"),
                "plan_works": found.plan_works,
                "code": wording.plain_torch(self, found.plan),
                **details,
            }
        advice = wording.recommendation(self)
        return {"safe": self.safe, "recommendation": advice, **_strict(data)}


def _strict(value: Any) -> Any:
    """JSON has no inf and no NaN, so they become strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
