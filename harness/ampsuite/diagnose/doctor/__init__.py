"""Names the root cause of a mixed-precision fault in someone else's training run.

`observe/` turns what torch does into events, each module of `checks/` judges one kind of fault
from them, and `findings` puts the root cause first. All that runs beside the user's code needs
only torch and the standard library.
"""
