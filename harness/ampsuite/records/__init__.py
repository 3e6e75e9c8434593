"""The run record: the only thing that passes between running cases and reading results."""

from ampsuite.records.model import (
    ENVIRONMENT,
    OK_VERDICTS,
    SCHEMA,
    CaseText,
    Comparison,
    Curve,
    Environment,
    Evidence,
    Gpu,
    Raised,
    Ratio,
    Record,
    Result,
    ScenarioText,
    Throughput,
    Verdict,
    environment_error,
    now,
)
from ampsuite.records.read import find_records, read_record, read_records
from ampsuite.records.write import write_record

__all__ = [
    "ENVIRONMENT",
    "OK_VERDICTS",
    "SCHEMA",
    "CaseText",
    "Comparison",
    "Curve",
    "Environment",
    "Evidence",
    "Gpu",
    "Raised",
    "Ratio",
    "Record",
    "Result",
    "ScenarioText",
    "Throughput",
    "Verdict",
    "environment_error",
    "find_records",
    "now",
    "read_record",
    "read_records",
    "write_record",
]
