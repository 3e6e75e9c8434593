"""Everything that reads results. Nothing here imports torch.

Data flows one way. `records` defines the file that a run writes. `history` merges records into one
timeline for each environment, judging sweeps against `baselines`. `table` and `gate` are the two
views of a history: what each scenario does where, and whether a move between releases is safe.
`site` shows both.
"""
