"""Finds the two torch releases between which a case, a finding or a script changed its behaviour.

`subjects` runs one of those in an environment, and reduces the outcome to a signature. `search`
halves each range whose ends have different signatures, and `render` prints the answer. A user's
script runs under `launch`, which writes down the exception.
"""
