"""`ampsuite inspect`: finds what in a checkpoint will break a resumed run.

`folders` lists the files, `formats` and `unpickling` read each into a tree, and `tensors` streams
the values through. `checks` judges the tree, and `inspection` runs those steps and prints the
result. Nothing here imports torch or runs a checkpoint's pickled code.
"""
