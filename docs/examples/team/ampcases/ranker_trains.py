"""Our ranker fine-tunes under mixed precision"""

import torch
from search.ranker import encode, ranker

from ampsuite.case import model_case


def batch():
    return encode(["jaguar", "jaguar"], ["a big cat", "a car maker"]), torch.tensor([0.0, 1.0])


def loss(model, batch):
    pairs, relevant = batch
    scores = model(**pairs).logits.squeeze(1)
    return torch.nn.functional.binary_cross_entropy_with_logits(scores, relevant)


CASE = model_case(ranker, batch, loss, optimizer=lambda p: torch.optim.AdamW(p, lr=2e-5), steps=8)
