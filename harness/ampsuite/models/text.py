"""A transformer text classifier that allows second-order gradients, and sentences for it."""

import torch
from torch import nn

from ampsuite.case.run import Run
from ampsuite.models.toy import Batches


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # need_weights keeps to plain ops: the fused attention kernels have no second derivative.
        tokens = tokens + self.attention(tokens, tokens, tokens, need_weights=True)[0]
        return self.norm(tokens + self.feed_forward(tokens))


class Classifier(nn.Module):
    """Takes embedded tokens, so that synthetic inputs can be learned."""

    def __init__(self, layers: int = 1, heads: int = 2, width: int = 16) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, 2)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(embedded).mean(dim=1))


def sentences(run: Run, count: int = 8, length: int = 6, width: int = 16) -> Batches:
    """Embedded sentences of two topics, which share no word."""
    topics = torch.arange(count) % 2
    words = torch.randint(4, (count, length)) + 4 * topics.unsqueeze(1)
    return run.batches(torch.randn(8, width)[words], topics, size=8)


def timed_classifier(run: Run) -> tuple[Classifier, Batches]:
    assert run.batch_size is not None
    layers, heads, width, length = (12, 12, 768, 128) if run.full_size else (1, 4, 192, 20)
    model = Classifier(layers, heads, width).to(run.device)
    return model, sentences(run, run.batch_size, length, width)
