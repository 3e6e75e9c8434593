"""The record: the JSON file that one run in one environment writes.

It is all that passes from running cases to reading results. `schema` defines it. `write` removes
credentials, machine names and a team's source before it reaches the disk. `read` validates a file
and passes it through `upgrade`, so the rest of ampsuite only ever sees today's records.
"""
