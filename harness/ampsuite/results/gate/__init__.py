"""What changed between two records, or between two sets of them. It imports no torch."""
