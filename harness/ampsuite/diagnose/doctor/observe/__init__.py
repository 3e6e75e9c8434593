"""Turns what torch does into the events that the checks judge."""
