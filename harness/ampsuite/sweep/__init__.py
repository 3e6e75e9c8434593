"""Looks for AMP bugs in torch that no case knows.

A *subject* is an op, a layer or a small program (`subjects/`). A *transform* is a way to run it,
such as `torch.compile` or `vmap`, together with the reference that it has to agree with (`modes/`).
`judge` runs both and rules out what rounding explains, `reduce` shrinks what is left, and
`grouping` joins the differences that have one cause into a finding, with a script.

`launch` starts `server` in a child process, which imports torch once and forks for each batch of
subjects (`pool`), so that a crash or a hang is put down to the subject that caused it.
"""
