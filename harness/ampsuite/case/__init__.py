"""Everything that a case file imports. docs/cases.md is the guide.

A case declares its scenarios and what is expected of them (`spec`), what they need in order to run
(`needs`), and how their failures are recognised (`symptoms`). Each scenario is one or two functions
that take a `Run` (`run`). The runner calls them, and keeps what they did as a `Trace` (`trace`).
`model_case` (`model`) builds a whole case from a model, a batch and a loss.
"""

from ampsuite.case import needs, symptoms
from ampsuite.case.model import model_case
from ampsuite.case.run import Run, Steps
from ampsuite.case.spec import (
    ANY_CARD,
    CORRECT,
    Case,
    Control,
    Invariant,
    Outcome,
    Raises,
    Scenario,
    Symptom,
    Workload,
)

__all__ = [
    "ANY_CARD",
    "CORRECT",
    "Case",
    "Control",
    "Invariant",
    "Outcome",
    "Raises",
    "Run",
    "Scenario",
    "Steps",
    "Symptom",
    "Workload",
    "model_case",
    "needs",
    "symptoms",
]
