"""The gate: whether it is safe to move from one torch release, or one night, to another.

`compare` pairs the environments of the two sides. For each pair, `changes` and `speed` list what
differs, telling failures apart by their `signatures`. `accepted` marks the changes that a team has
reviewed. `decision` turns the rest into Yes, No or No answer, and into every command's exit status.
`render` and `junit` print it.

One rule holds throughout: what was skipped, missing, unreadable or crashed never counts as a pass.
"""
