"""Merges records into one history for each environment."""
