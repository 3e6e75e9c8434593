"""The op behind 2.6.0's slower fp16 ResNet on a CPU: a convolution's backward on a 1x1 map."""

import torch

torch.manual_seed(0)
images = torch.randn(4, 512, 1, 1).half()
weight = torch.randn(512, 512, 3, 3).half().requires_grad_()
output = torch.nn.functional.conv2d(images, weight, padding=1)
gradient = torch.randn_like(output)


def step() -> None:
    torch.autograd.grad(output, weight, gradient, retain_graph=True)
