"""Everything that a case file uses of the harness. docs/cases.md is the guide."""

from ampsuite.case import needs, symptoms
from ampsuite.case.cuda import as_on_cuda, asking_about_gpu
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
    "as_on_cuda",
    "asking_about_gpu",
    "model_case",
    "needs",
    "symptoms",
]
