"""What changed between two records, or between two sets of them. It imports no torch."""

from ampsuite.compare.change import HEADINGS, Change, Column, Kind
from ampsuite.compare.difference import changes
from ampsuite.compare.pairing import column_name, compare_columns

__all__ = ["HEADINGS", "Change", "Column", "Kind", "changes", "column_name", "compare_columns"]
