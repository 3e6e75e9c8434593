"""How a case declares its scenarios, and what is expected of each."""

import inspect
import itertools
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from ampsuite.case.run import Run, Steps
from ampsuite.case.trace import Failure, Trace
from ampsuite.common.gpus import PRECISIONS, PROFILES
from ampsuite.compat.api import at_least

Trains = Callable[[Run], Steps]
Need = Callable[[Run], str | None]  # why the run cannot go ahead, or None

ANY_CARD = "any"


@dataclass(frozen=True)
class Raises:
    type: type[BaseException]
    text: str  # a regular expression; "" stands for an assertion with no text
    function: str = ".*"  # a regular expression for the whole name of the raising function
    by_case: bool = False  # the error is a library's that the case stands in for

    def matches(self, failure: Failure) -> bool:
        return (
            self.type.__name__ in failure.types
            and bool(re.search(self.text or r"\A\Z", failure.text))
            and bool(re.fullmatch(self.function, failure.function))
            and failure.by_case == self.by_case
        )

    def __str__(self) -> str:
        text = self.text.replace("\\", "") or "(no text)"
        where = "" if self.function == ".*" else f" [in {self.function}()]"
        return f"{self.type.__name__}: {text}{where}"


@dataclass(frozen=True)
class Symptom:
    """A silent failure, told from the traces of the broken and the fixed version."""

    text: str
    shows: Callable[[Trace, Trace], bool]
    in_weights: bool = False  # the losses do not show it, so its script prints how far they moved
    in_scale: bool = False  # its script prints the scale after each step

    def __str__(self) -> str:
        return self.text


class Correct:
    def __str__(self) -> str:
        return "correct behaviour"


CORRECT = Correct()
Outcome = Raises | Symptom | Correct
# One outcome; or outcomes by the first release that has each; or one that depends on the run.
Expectation = Outcome | Mapping[str, Outcome] | Callable[[Run], Outcome]


@dataclass(frozen=True)
class Spec:
    name: str
    _: KW_ONLY
    doc: str = ""
    variants: Sequence[str] = ("",)  # each reaches the scenario as `run.variant`
    needs: Sequence[Need] = ()
    steps: int = 32
    ranks: bool = False  # runs in two processes, which share a process group
    card: str | None = None  # a profile's name, or ANY_CARD
    slow: bool = False
    precisions: Sequence[str] = ()  # each gets a result, and all but the first a suffix to its id

    def __post_init__(self) -> None:
        names = [self.name, *self.variants]
        if isinstance(self.variants, str) or len(names) < 2:
            raise ValueError(f"{self.name}: variants takes a list of at least one name")
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"a scenario and its variants are named by strings, not by {names}")
        if self.card not in (None, ANY_CARD, *PROFILES):
            raise ValueError(f"{self.name}: card takes ANY_CARD or one of {', '.join(PROFILES)}")
        if not set(self.precisions) <= set(PRECISIONS):
            raise ValueError(f"{self.name}: precisions takes a list of {', '.join(PRECISIONS)}")

    def label(self, variant: str, precision: str) -> str:
        """What stands between the brackets of a result's id."""
        suffix = precision if precision in self.precisions[1:] else ""
        return "-".join(filter(None, (self.name, variant, suffix)))

    def parameters(self) -> list[tuple[str, str]]:
        """The variant and the precision of each of its results."""
        return list(itertools.product(self.variants, self.precisions or [""]))


@dataclass(frozen=True)
class Invariant(Spec):
    """A clause of torch's contract, held against an oracle with `run.check`."""

    form: Callable[[Run], None]


@dataclass(frozen=True, kw_only=True)
class Training(Spec):
    twin: Trains | None = None  # what the result must be close to; by default itself, in fp32
    exact: bool = False  # `twin` runs under AMP too, and has to be repeated exactly
    tolerance: float = 0.05  # on the final loss, as a share of the reference's progress


@dataclass(frozen=True)
class Control(Training):
    """Code that was suspected, and trains."""

    form: Trains


@dataclass(frozen=True)
class Scenario(Training):
    broken: Trains
    fixed: Trains
    _: KW_ONLY
    cause: str
    fix: str = ""  # one sentence on what `fixed` does differently
    expect: Expectation
    on_cuda: Expectation | None = None  # where a GPU differs from the CPU
    without_fp16: Expectation | None = None  # where bf16 and fp32 differ from fp16
    inferred: bool = False  # the source does not prove the cause
    seen_on_a_card: bool = False

    def expectation(self, run: Run) -> Expectation:
        if run.without_fp16 and self.without_fp16:
            return self.without_fp16
        return self.on_cuda if run.device == "cuda" and self.on_cuda else self.expect

    def expected(self, run: Run) -> Outcome:
        expectation = self.expectation(run)
        if isinstance(expectation, Mapping):
            reached = [outcome for first, outcome in expectation.items() if at_least(first)]
            outcome = reached[-1] if reached else next(iter(expectation.values()))
        else:
            outcome = expectation(run) if callable(expectation) else expectation
        if not isinstance(outcome, Outcome):
            raise TypeError(f"expect takes Raises(...), a Symptom or CORRECT, not {outcome!r}")
        return outcome

    def symptoms(self, run: Run) -> list[Symptom]:
        """Every silent failure that some release shows."""
        expectation = self.expectation(run)
        known = expectation.values() if isinstance(expectation, Mapping) else [self.expected(run)]
        return [outcome for outcome in known if isinstance(outcome, Symptom)]


@dataclass(frozen=True)
class Workload:
    """A training loop whose throughput is recorded."""

    form: Trains
    _: KW_ONLY
    tiny: tuple[str, int]  # the model and the batch size on a CPU
    full: tuple[str, int]  # on a GPU, where the batch is halved until it fits
    variant: str = ""
    needs: Sequence[Need] = ()


class Case:
    """A case file's CASE. The file's name is its id, and its docstring the title and the text."""

    # By the file whose top level made them, so that a second Case in one does not go unnoticed.
    declared: ClassVar[dict[str, list["Case"]]] = defaultdict(list)

    def __init__(
        self,
        *scenarios: Scenario | Control | Invariant,
        sources: Sequence[str] = ("found here",),
        needs: Sequence[Need] = (),
        workloads: Sequence[Workload] = (),
    ) -> None:
        names = [scenario.name for scenario in scenarios]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"a case needs scenarios with distinct names, not {names}")
        ids = [each.label(*parameters) for each in scenarios for parameters in each.parameters()]
        if len(set(ids)) < len(ids):
            raise ValueError(f"a case's scenarios and variants must give distinct ids, not {ids}")
        if len({workload.variant for workload in workloads}) < len(workloads):
            raise ValueError("a case's workloads need distinct variants")
        if not sources or isinstance(sources, str):
            raise ValueError('a case needs a list of sources; ["found here"] will do')
        self.scenarios, self.sources = scenarios, list(sources)
        self.needs, self.workloads = needs, workloads
        callers = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
        file = next((code.co_filename for code in callers if code.co_name == "<module>"), "")
        Case.declared[file].append(self)
