"""The audit: whether a model trains as well in 16 bits as in fp32, and what to do if it does not.

`api` is the entry point. `passes` runs the user's loss once, in fp32 or under autocast, while
`tracing` records each kernel and layer and `snapshot` undoes the side effects. `verdict` compares a
16-bit pass with the fp32 reference and with the noise that training has anyway, and `updates` does
the same for an optimizer's step. If that fails, `search` runs `trials` to find the fewest layers to
keep in fp32, which `apply` puts into effect. `cost` times the result.

The findings are the plain data in `results`, which `report` and `page` display. Those three need no
torch, and all but `page` need nothing else, so the audit can run in another environment.
"""
