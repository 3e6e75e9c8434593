"""Names the root cause of a mixed-precision fault in someone else's training run.

`launch` starts the script with `boot/` on its path, which opens a `session` in each process that
imports torch; `ampsuite.watch()` opens one directly. The session installs `observe/`, which turns
what torch does into events, and `checks/`, which judge them. `diagnosis` puts the root cause first
and decides the status, and `advice` words each fix for the script. Whatever runs in the user's
process needs only torch and the standard library.
"""
