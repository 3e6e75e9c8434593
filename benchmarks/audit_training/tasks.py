"""Models with their data and loss. Each function builds one from the current random state.

The text is Python's own reference manual (`pydoc_data`), and all other data is generated, so that
only the pretrained weights are downloaded.
"""

import functools
import itertools
import math
import pydoc_data.topics
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


@dataclass
class Task:
    model: nn.Module
    draw: Callable  # returns a new batch, from torch's random state
    run: Callable  # takes a batch, and returns the loss or, for inference, the outputs
    answers: Callable = lambda outputs: outputs.argmax(-1)  # what a user reads from the outputs


@functools.cache
def sentences():
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    return sorted(set(re.findall(r"[A-Z][a-z]+(?: [a-z,]+){11,}", text)))


def some_sentences(count):
    return [sentences()[index] for index in torch.randperm(len(sentences()))[:count]]


def mlp(*widths):
    layers = [
        layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())
    ]
    return nn.Sequential(*layers[:-1])


def signal(x):
    """A smooth function of the first three features, with a spread of about 1."""
    return (x[:, :1] * 0.7 + (x[:, 1:2] * 1.5).sin() + 0.3 * x[:, 2:3].abs()) - 0.25


def classes(x):
    return (x[:, 0] + x[:, 1] * x[:, 2] > 0).long() + 2 * (x[:, 3] > x[:, 4]).long()


def gratings(count, size):
    """Noisy images of stripes, whose class is one of four directions."""
    labels = torch.randint(4, (count,))
    angle = (labels * math.pi / 4 + 0.2 * torch.randn(count)).view(-1, 1, 1, 1)
    axis = torch.linspace(0, 20, size)
    phase = angle.cos() * axis + angle.sin() * axis[:, None] + 6 * torch.rand(count, 1, 1, 1)
    return phase.sin() * (0.5 + torch.rand(count, 3, 1, 1)) + 0.5 * torch.randn(
        count, 3, size, size
    ), labels


# Pretrained


def pretrained(kind, name, length):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    return model, functools.partial(tokenizer, **options)


def language_model(name, inference=False):
    model, encode = pretrained("AutoModelForCausalLM", name, 12)

    def run(ids):
        return model(ids).logits if inference else model(ids, labels=ids).loss

    return Task(model.train(not inference), lambda: encode(some_sentences(4)).input_ids, run)


def t5(name, inference=False):
    """Continues a sentence."""
    model, encode = pretrained("AutoModelForSeq2SeqLM", name, 8)

    def draw():
        words = [each.split() for each in some_sentences(4)]
        starts, ends = (
            [" ".join(each[part]) for each in words] for part in (slice(5), slice(5, None))
        )
        return {**encode(starts), "labels": encode(ends).input_ids}

    def run(batch):
        return model(**batch).logits if inference else model(**batch).loss

    return Task(model.train(not inference), draw, run)


def minilm(inference=False):
    """Matches each sentence's first half with its second, against the rest of the batch."""
    model, encode = pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", 10)

    def draw():
        words = [each.split() for each in some_sentences(16)]
        return encode(
            [" ".join(each[part]) for part in (slice(6), slice(6, None)) for each in words]
        )

    def run(batch):
        tokens = model(**batch).last_hidden_state * batch.attention_mask[..., None]
        starts, ends = F.normalize(tokens.sum(1), dim=-1).chunk(2)
        scores = 20 * starts @ ends.T
        return scores if inference else F.cross_entropy(scores, torch.arange(len(scores)))

    return Task(model.train(not inference), draw, run)


def resnet(name, is_pretrained, frozen=False):
    import timm

    model = timm.create_model(name, pretrained=is_pretrained, num_classes=4, zero_init_last=False)
    if frozen:
        model.requires_grad_(False).fc.requires_grad_(True)
    return Task(
        model, lambda: gratings(16, 32), lambda batch: F.cross_entropy(model(batch[0]), batch[1])
    )


def dinov2():
    """Finds each image's nearest neighbour in the batch."""
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def nearest(features):
        return torch.cdist(features, features).fill_diagonal_(math.inf).argmin(1)

    return Task(model, lambda: gratings(16, 56)[0], lambda x: model(x).pooler_output, nearest)


# From scratch


def classifier(offset=0.0, unit=1.0, loss_weight=1.0, batch_norm=False):
    """On features that come as `offset + unit * x`, such as years or wavelengths in metres."""
    norm = nn.BatchNorm1d(64, eps=1e-5 * unit**2) if batch_norm else nn.LayerNorm(64)
    model = nn.Sequential(nn.Linear(8, 64, bias=not batch_norm), norm, nn.GELU(), mlp(64, 64, 4))

    def run(x):
        return loss_weight * F.cross_entropy(model(offset + unit * x), classes(x))

    return Task(model, lambda: torch.randn(64, 8), run)


def regression(offset=0.0, spread=1.0, noise=0.1, starts_at_the_mean=True):
    model = mlp(8, 64, 64, 1)
    if starts_at_the_mean:
        nn.init.constant_(model[-1].bias, offset)

    def draw():
        x = torch.randn(64, 8)
        return x, offset + spread * (signal(x) + noise * torch.randn(64, 1))

    return Task(model, draw, lambda batch: F.mse_loss(model(batch[0]), batch[1]))


class Attention(nn.Module):
    """Causal, with rotary positions whose angles come from a matrix product, as in Llama."""

    def __init__(self, width, mask_value):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.mask_value = nn.Linear(width, width), mask_value
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width))

    def forward(self, x, positions):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        half = query.size(-1) // 2
        angles = positions[:, None, :, None] @ (100 ** (-torch.arange(half) / half))[None]
        cos, sin = angles.cos(), angles.sin()
        query, key = (
            torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
            for a, b in (query.chunk(2, -1), key.chunk(2, -1))
        )
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        scores = (query @ key.mT / math.sqrt(2 * half)).masked_fill(future, self.mask_value)
        x = x + self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, symbols, width, depth, mask_value=-math.inf):
        super().__init__()
        self.embedding, self.head = nn.Embedding(symbols, width), nn.Linear(width, symbols)
        self.blocks = nn.ModuleList(Attention(width, mask_value) for _ in range(depth))

    def forward(self, ids, starts):
        x, positions = self.embedding(ids), starts + torch.arange(float(ids.size(1)))
        for block in self.blocks:
            x = block(x, positions)
        return self.head(x)


def characters():
    return torch.tensor([list(each.encode()[:33]) for each in some_sentences(16)])


def character_transformer(mask_value=-math.inf):
    model = Transformer(128, 48, 2, mask_value)

    def run(ids):
        return F.cross_entropy(model(ids[:, :-1], torch.zeros(len(ids), 1)).mT, ids[:, 1:])

    return Task(model, characters, run)


def character_gru():
    model = nn.ModuleList(
        [nn.Embedding(128, 32), nn.GRU(32, 64, batch_first=True), nn.Linear(64, 128)]
    )

    def run(ids):
        return F.cross_entropy(model[2](model[1](model[0](ids[:, :-1]))[0]).mT, ids[:, 1:])

    return Task(model, characters, run)


def recall(longest):
    """Names the symbol three places back, in a window of a sequence with `longest` positions."""
    model = Transformer(16, 32, 1)

    def draw():
        return torch.randint(16, (16, 24)), torch.randint(longest - 24, (16, 1)).float()

    def run(batch):
        return F.cross_entropy(model(*batch)[:, 3:].mT, batch[0][:, :-3], label_smoothing=0.1)

    return Task(model, draw, run)


def seasons(longest):
    """Learns a daily cycle from the hour's number, through a linear layer of frequencies."""
    frequencies = nn.Linear(1, 8, bias=False).requires_grad_(False)
    frequencies.weight.copy_(2 * math.pi / torch.tensor([6, 8, 12, 24, 48, 96, 168, 720])[:, None])
    model = nn.ModuleList([frequencies, mlp(16, 64, 1)])

    def draw():
        hours = torch.randint(longest, (64, 1)).float()
        return hours, (hours * math.pi / 12).sin() + (
            hours * math.pi / 4
        ).cos() + 0.2 * torch.randn(64, 1)

    def run(batch):
        angles = frequencies(batch[0])
        return F.mse_loss(model[1](torch.cat([angles.sin(), angles.cos()], 1)), batch[1])

    return Task(model, draw, run)


def autoencoder():
    """Variational, with the loss summed over the pixels."""
    model = nn.ModuleList([mlp(192, 96, 16), mlp(8, 96, 192)])

    def run(x):
        mean, log_variance = model[0](x).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn(mean.shape)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (F.mse_loss(model[1](code), x, reduction="sum") + divergence) / len(x)

    return Task(model, lambda: gratings(32, 8)[0].flatten(1), run)


def mixture(features):
    """A Gaussian mixture's likelihood, taken as a product of densities and not in log space."""
    model = mlp(8, 64, 3 * features)

    def draw():
        x = torch.randn(64, 8)
        return x, signal(x) + 0.3 * torch.randn(64, features)

    def run(batch):
        means = model(batch[0]).unflatten(1, (3, features))
        densities = (-(batch[1][:, None].to(means.dtype) - means).square() / 2).exp() / 2.5
        return -(densities.cumprod(-1)[..., -1].mean(1) + 1e-30).log().mean()

    return Task(model, draw, run)


def prototypes(offset):
    """Classifies by squared distance, expanded as |x|^2 - 2 x.c + |c|^2."""
    model = nn.ModuleList([mlp(8, 64, 16), nn.Embedding(4, 16)])

    def run(x):
        points, centres = model[0](x) + offset, 0.3 * model[1].weight + offset
        squares = points.square().sum(1, keepdim=True) + centres.square().sum(1)
        return F.cross_entropy(2 * points @ centres.T - squares, classes(x))

    return Task(model, lambda: torch.randn(64, 8), run)


def derivative(step):
    """Solves u' = cos(3x), with the derivative taken by a finite difference."""
    model = mlp(1, 64, 64, 1)

    def run(x):
        slope = (model(x + step) - model(x - step)) / (2 * step)
        return F.mse_loss(slope, (3 * x).cos() + 0.1 * torch.randn(x.shape))

    return Task(model, lambda: torch.rand(64, 1) * 4 - 2, run)
