"""What every other package may use, and none owns. Nothing here imports torch.

There are two kinds of module: plumbing (files, paths, child processes, settings, text, the
statistics of paired timing), and tables of facts (`releases`, `gpus`).
"""
