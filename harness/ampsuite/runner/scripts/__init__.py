"""Stand-alone scripts."""
