"""Turns a form into a flat script of plain torch.

It folds and inlines, which is not right for all Python. So it is for the built-in cases alone, each
of whose scripts is run by a test.
"""
