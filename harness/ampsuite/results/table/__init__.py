"""The main table: scenario by torch release by hardware, with a verdict and a speed in each cell.

`model` builds it from a history. `terminal` prints it at the end of a run, and `export` writes it
as CSV, JSON or Markdown. The site draws the same model.
"""
