"""Whether a model is safe in 16 bits, what must stay in fp32, and whether it pays.

`passes` runs the model once under a plan, `judging` compares that with the fp32 twin, and `search`
looks for the smallest plan that holds. `run` puts them together. All but `page` needs only torch
and the standard library. The package is not called `audit`, which is the function's name.
"""
