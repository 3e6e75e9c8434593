"""Finds what in a checkpoint will break a resumed run. It imports no torch and runs no pickle."""
