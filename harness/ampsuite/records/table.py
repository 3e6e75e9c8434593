"""The main table."""

FORUM_FAMILY = "threads"
