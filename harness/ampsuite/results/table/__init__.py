"""The main table."""
