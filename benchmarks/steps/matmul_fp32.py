"""The op behind 2.0.1's faster fp32 steps on an AMD CPU: a matrix product, as in the ViT."""

import torch

torch.manual_seed(0)
tokens, weight = torch.randn(160, 192), torch.randn(192, 768)


def step() -> None:
    torch.mm(tokens, weight)
