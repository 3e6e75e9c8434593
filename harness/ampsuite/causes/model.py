"""What the catalogue says about a cause, and the families that causes and cases fall into."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

# In the order that the report shows them.
FAMILIES = {
    "threads": "The five forum threads",
    "torch-bugs": "torch's own bugs",
    "gradients": "No gradient reaches the optimizer",
    "scaler-calls": "Scaler calls out of order",
    "dtypes": "Wrong dtype",
    "range": "Numbers out of range",
    "state": "Scaler and optimizer state",
    "hardware": "Hardware",
    "setup": "Versions and settings",
    "cost": "Speed and memory",
    "invariants": "Invariants",
}

# A message that torch raises outranks a warning, and both outrank a bad number in a log.
ERROR, WARNING, HINT = 10_000, 1_000, 300
NOTICE = 50  # healthy runs print it too, so it is explained but is no finding

# Part of every fix that says "in fp32", since autocast would cast a `.float()` input straight back.
WITHOUT_AUTOCAST = (
    'turn autocast off there, with `torch.autocast("cuda", enabled=False)`, and call `.float()` on '
    "the inputs inside that block"
)


@dataclass(frozen=True)
class LogSymptom:
    """Something that an error or a log says."""

    title: str
    phrases: tuple[str, ...]  # as printed; `matcher.phrase` has the gaps and wildcards
    cases: tuple[str, ...] = ()  # those that show this very symptom, beyond each cause's own
    weight: int = ERROR
    note: str = ""
    causes: tuple[str, ...] = ()  # likeliest first; filled in from the causes' entries
    vague: bool = False  # dropped where the text has an error that is known word for word
    ambiguous: bool = False  # its causes look alike in a log, so their order is only a guess


@dataclass(frozen=True)
class Clue:
    """Context that promotes causes and cases. Without a symptom it suggests nothing."""

    title: str  # completes "the text mentions ..."
    phrases: tuple[str, ...]
    cases: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()  # filled in from the causes' entries
    weight: int = 1  # 2 for one that all but settles it
    against: tuple[str, ...] = ()  # the causes that it makes less likely; filled in too


@dataclass(frozen=True)
class Situation:
    """One way in which a cause comes about, where the general advice would not fit."""

    scenario: str  # as `ampsuite repro` takes it: `case:scenario`
    summary: str
    fix: str
    signs: tuple[LogSymptom | Clue, ...] = ()  # any one of these in a text selects it


class Harm(Enum):
    """What a cause does to a run, which decides what else it can bring about."""

    NO_GRADIENT = auto()
    BROKEN_ITERATION = auto()
    BAD_VALUE = auto()  # a non-finite value that the data or the code brings in
    BLOW_UP = auto()  # a non-finite value that an earlier fault can also produce
    AFTERMATH = auto()  # what a run of skipped steps leaves behind
    OTHER = auto()


_AFTER_NONFINITE = (Harm.BLOW_UP, Harm.NO_GRADIENT, Harm.AFTERMATH, "grads-not-cleared")
_FOLLOWS: dict[Harm, tuple[Harm | str, ...]] = {
    Harm.NO_GRADIENT: (Harm.NO_GRADIENT, Harm.BROKEN_ITERATION),
    Harm.BROKEN_ITERATION: (Harm.BROKEN_ITERATION, Harm.BLOW_UP, Harm.AFTERMATH),
    Harm.BAD_VALUE: _AFTER_NONFINITE,
    Harm.BLOW_UP: _AFTER_NONFINITE,
}


@dataclass(frozen=True)
class Cause:
    """The three texts are plain sentences, with `code` in backticks."""

    id: str
    family: str
    summary: str
    fix: str
    tell_apart: str  # a check that separates this cause from others with the same symptom
    case: str = ""  # the case that shows it; the cause's own id unless given

    # For `explain`: each symptom, with this cause's place among those that have it (1 leads).
    symptoms: Mapping[LogSymptom, float] = field(default_factory=dict, hash=False)
    clues: tuple[Clue, ...] = ()

    # For the doctor.
    proven_by: str = ""  # a regular expression for an error that has no other cause
    harm: Harm = Harm.OTHER
    leads_to: tuple[Harm | str, ...] = ()  # harms and causes, beyond those that follow its harm
    mild: bool = False  # comes early, and must not hide a worse fault that comes later

    unlikely_with: tuple[Clue, ...] = ()
    situations: Mapping[str, Situation] = field(default_factory=dict, hash=False)
    scenario: str = ""  # set by `as_in`

    def __post_init__(self) -> None:
        if not self.case:
            object.__setattr__(self, "case", self.id)

    def as_in(self, situation: str) -> "Cause":
        """The same cause, with the summary, fix and case that fit one of its situations."""
        seen = self.situations[situation]
        case = seen.scenario.partition(":")[0]
        return replace(self, summary=seen.summary, fix=seen.fix, case=case, scenario=seen.scenario)

    def can_lead_to(self, later: "Cause") -> bool:
        """Whether the doctor should list `later` as a consequence of this cause."""
        effects = (*_FOLLOWS.get(self.harm, ()), *self.leads_to)
        return later.harm in effects or later.id in effects
