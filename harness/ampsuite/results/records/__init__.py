"""The run record: the only thing that passes between running cases and reading results."""
