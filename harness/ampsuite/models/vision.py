"""A ResNet from torchvision's blocks, and images that it can tell apart."""

import torch
from torch import nn

from ampsuite.case.run import Run
from ampsuite.models.toy import Batches


def resnet(run: Run, width: int = 4) -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    stem = nn.Conv2d(3, width, 2, stride=2)
    blocks = [BasicBlock(width, width), BasicBlock(width, width)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)]
    return nn.Sequential(stem, *blocks, *head).to(run.device)


def images(run: Run, count: int = 16, side: int = 8, seed: int = 0) -> Batches:
    """Four classes, each a colour under noise."""
    labels = torch.arange(count) % 4
    colours = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]])[labels]
    noise = torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))
    return run.batches(2 * colours[:, :, None, None] + 0.3 * noise, labels, size=8)


def timed_resnet(run: Run) -> tuple[nn.Module, Batches]:
    from torchvision.models import resnet50

    assert run.batch_size is not None
    model = resnet50(num_classes=4).to(run.device) if run.full_size else resnet(run, width=32)
    return model, images(run, 2 * run.batch_size, side=224 if run.full_size else 16)
