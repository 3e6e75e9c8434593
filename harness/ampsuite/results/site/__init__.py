"""Merges records into a static site. It imports no torch and no case."""
