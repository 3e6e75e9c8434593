"""`flex_attention` refuses mixed dtypes under autocast

It compares the dtypes of query, key and value before autocast has seen them. A 16-bit query from a
`Linear` and fp32 keys are refused, where `scaled_dot_product_attention` casts them. Cast them
yourself.
"""

import torch

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.compat.state import forget_compiled_code
from ampsuite.models.loop import train
from ampsuite.models.toy import regression, sgd, trains_plainly


def fit(run: Run, memory_dtype: torch.dtype) -> Steps:
    from torch.nn.attention.flex_attention import flex_attention

    forget_compiled_code()
    model, batches = regression(run)
    yield from train(run, model, batches, sgd(model), run.scaler())
    memory = torch.randn(1, 1, 4, 32, device=run.device).to(memory_dtype)
    with torch.no_grad(), run.autocast():
        query = model[0](torch.randn(1, 1, 4, 8, device=run.device))
        flex_attention(query, memory, memory)


def leaves_it_to_autocast(run: Run) -> Steps:
    yield from fit(run, memory_dtype=torch.float32)


def casts_by_hand(run: Run) -> Steps:
    yield from fit(run, memory_dtype=run.dtype)


CASE = Case(
    Scenario(
        "fp32-keys",
        leaves_it_to_autocast,
        casts_by_hand,
        cause="torch-bug",
        fix="Cast the keys and values to the query's dtype yourself.",
        expect={
            "2.5": Raises(ValueError, "to have the same dtype", "_validate_sdpa_input"),
            "2.11": CORRECT,
        },
        twin=trains_plainly,
        needs=[needs.torch_from("2.5", "`flex_attention`")],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/165468",
        "https://github.com/pytorch/pytorch/pull/171160",
    ],
)
