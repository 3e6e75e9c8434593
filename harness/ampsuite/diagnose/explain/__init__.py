"""`ampsuite explain`: names the likely causes of an error or a log, without running anything.

`inputs` turns the argument into pieces of text. `logs` searches them, one at a time, for the
symptoms and clues in `ampsuite.causes`, helped by `metrics`, which follows the logged numbers from
line to line. `explanation` ranks the causes, adds what the suite has recorded, and prints the
answer. `digest` rebuilds that recorded data.
"""
