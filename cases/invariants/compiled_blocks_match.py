"""Inductor's attention and fused norms give what eager does

Two blocks that inductor was reported to get wrong under autocast, on CUDA alone: attention with an
added bias, which was refused for its dtype, and embeddings, `Linear` and `RMSNorm`, which were
silently wrong on sm_120. Which releases have the faults is not known, so a GPU that has one
shows it as a regression.
"""

from collections.abc import Callable

import torch
from torch import nn

from ampsuite.case import Case, Invariant, Run, needs
from ampsuite.compat.state import forget_compiled_code


def compare(run: Run, block: Callable[[], torch.Tensor]) -> None:
    forget_compiled_code()
    with run.autocast():
        run.check_close("the output", torch.compile(block)(), block())


def attention(run: Run) -> None:
    project = nn.Linear(64, 192).to(run.device)
    x = torch.randn(2, 4, 64, 64, device=run.device)
    bias = torch.randn(2, 1, 64, 64, device=run.device)

    def block() -> torch.Tensor:
        query, key, value = project(x).chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(query.float(), key.float(), value, bias)

    compare(run, block)


def embeddings(run: Run) -> None:
    words, places = nn.Embedding(100, 128).to(run.device), nn.Embedding(64, 128).to(run.device)
    project, norm = nn.Linear(8, 128).to(run.device), nn.RMSNorm(128).to(run.device)
    ids, x = torch.randint(64, (4, 64), device=run.device), torch.randn(4, 64, 8, device=run.device)
    compare(run, lambda: norm(words(ids) + places(ids) + project(x)))


CASE = Case(
    Invariant("biased-attention", attention, slow=True),
    Invariant("embeddings-and-norm", embeddings, slow=True),
    sources=[
        "https://github.com/pytorch/pytorch/issues/124901",
        "https://github.com/pytorch/pytorch/issues/191433",
    ],
    needs=[needs.compiler, needs.Library("setuptools"), needs.torch_from("2.4", "`RMSNorm`")],
)
