"""What a sweep leaves in a record."""

from dataclasses import dataclass, field

MODES = ("eager", "compile", "export", "func", "checkpoint", "distributed")


def fact_key(subject: str, emulated: bool) -> str:
    return subject + " on CUDA (emulated)" * emulated


@dataclass(frozen=True)
class SweepFinding:
    """One root, with every subject that shows it."""

    id: str
    subject: str  # as torch spells it; the simplest one that shows the finding
    mode: str
    kind: str  # such as raises, dtype or numbers; docs/sweep.md has them all
    detail: str
    known: bool
    also: list[str] = field(default_factory=list)  # the other subjects with this root
    emulated: bool = False  # seen on fake CUDA tensors, not on a GPU
    script: str = ""  # left out if the shipped baseline of this hardware holds it


@dataclass(frozen=True)
class Sweep:
    modes: list[str]
    findings: list[SweepFinding]
    hardware: str = ""  # the kind that baselines go by: "cpu-avx512f", "cuda-sm80"
    baselines: dict[str, str] = field(default_factory=dict)  # mode: the release it was held to
    gone: list[str] = field(default_factory=list)  # ids in the baseline that did not show
    checked: dict[str, int] = field(default_factory=dict)  # mode: comparisons with a twin
    passed_over: dict[str, int] = field(default_factory=dict)  # reason: comparisons not made
    facts: dict[str, str] = field(default_factory=dict)  # torch's choices, which compare follows
    uncovered: list[str] = field(default_factory=list)  # autocast's ops and layers that none ran
    problems: list[str] = field(default_factory=list)  # what should have been swept and was not
    selection: str = ""  # how the subjects were narrowed; empty if they were not
    seconds: float = 0.0
    ways: list[str] = field(default_factory=list)  # that compared something, as ids begin with them
    # The modes in which this hardware had no baseline of this very release.
    borrowed: list[str] = field(default_factory=list)

    @property
    def new(self) -> list[SweepFinding]:
        return [each for each in self.findings if not each.known and each.mode in self.baselines]

    @property
    def unreviewed(self) -> list[SweepFinding]:
        """Unknown findings of the modes that no hardware has a baseline of this release for."""
        return [f for f in self.findings if not f.known and f.mode not in self.baselines]

    def way_of(self, finding: SweepFinding) -> str:
        """Empty if the record names no ways."""
        ways = (way for way in self.ways if finding.id.startswith(f"{way}-"))
        return max(ways, key=len, default="")

    @property
    def ok(self) -> bool:
        return not self.new and not self.problems
