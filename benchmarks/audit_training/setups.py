"""The setups: a task, a precision, and how a user trains it."""

import dataclasses
import random
from collections.abc import Callable
from functools import partial

import tasks
import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
ADAMW = partial(torch.optim.AdamW, fused=True)
SGD = partial(torch.optim.SGD, momentum=0.9)


@dataclasses.dataclass(frozen=True)
class Setup:
    task: Callable[[], tasks.Task]
    precision: str
    lr: float = 0.0
    steps: int = 0  # 0 for inference
    cast_weights: Callable | None = None  # picks the weights that are held in `precision`
    optimizer: Callable = ADAMW

    def build(self, seed, in_fp32=False):
        """The task and its optimizer."""
        torch.manual_seed(seed)
        task = self.task()
        if self.cast_weights and not in_fp32:
            for weight in filter(self.cast_weights, task.model.parameters()):
                weight.data = weight.data.to(DTYPES[self.precision])
        trained = [weight for weight in task.model.parameters() if weight.requires_grad]
        return task, self.optimizer(trained, lr=self.lr) if self.steps else None


def every(weight):
    return True


def frozen_matrices(weight):
    return not weight.requires_grad and weight.dim() > 1


SMOLLM = partial(tasks.language_model, "HuggingFaceTB/SmolLM2-135M-Instruct")
GPT2 = partial(tasks.language_model, "distilbert/distilgpt2")
FLAN = partial(tasks.t5, "google/flan-t5-small")
RESNET18 = partial(tasks.resnet, "resnet18.a1_in1k", True)
YEARS = partial(tasks.classifier, offset=2000.0, unit=3.0, batch_norm=True)
METRES = partial(tasks.classifier, unit=1e-8, batch_norm=True)
PRESSURE = partial(tasks.regression, offset=1000.0)

SETUPS = {
    "classifier-bf16": Setup(tasks.classifier, "bf16", 3e-3, 300),
    "classifier-bf16-weights-fast": Setup(tasks.classifier, "bf16", 3e-3, 300, every),
    "classifier-bf16-weights-slow": Setup(tasks.classifier, "bf16", 5e-5, 600, every),
    "classifier-bf16-weights-sgd": Setup(tasks.classifier, "bf16", 3e-4, 600, every, SGD),
    "classifier-fp16-weights": Setup(tasks.classifier, "fp16", 3e-3, 300, every),
    "classifier-small-loss-fp16": Setup(
        partial(tasks.classifier, loss_weight=1e-5), "fp16", 3e-3, 300
    ),
    "years-as-features-bf16": Setup(YEARS, "bf16", 3e-3, 300),
    "years-as-features-fp16": Setup(YEARS, "fp16", 3e-3, 300),
    "metres-as-features-bf16": Setup(METRES, "bf16", 3e-3, 300),
    "metres-as-features-fp16": Setup(METRES, "fp16", 3e-3, 300),
    "regression-bf16": Setup(tasks.regression, "bf16", 3e-3, 500),
    "targets-near-1000-bf16": Setup(PRESSURE, "bf16", 3e-3, 500),
    "targets-near-1000-fp16": Setup(PRESSURE, "fp16", 3e-3, 500),
    "targets-near-300-from-zero-bf16": Setup(
        partial(tasks.regression, 300.0, starts_at_the_mean=False), "bf16", 1e-2, 3000
    ),
    "targets-wide-bf16": Setup(partial(tasks.regression, 1000.0, 300.0), "bf16", 1e-2, 500),
    "targets-near-200000-fp16": Setup(
        partial(tasks.regression, 2e5, 5e4, starts_at_the_mean=False), "fp16", 1e-1, 500
    ),
    "positions-to-128-bf16": Setup(partial(tasks.recall, 128), "bf16", 1e-2, 200),
    "positions-to-8192-bf16": Setup(partial(tasks.recall, 8192), "bf16", 1e-2, 200),
    "positions-to-32768-fp16": Setup(partial(tasks.recall, 32768), "fp16", 1e-2, 200),
    "hours-of-a-week-fp16": Setup(partial(tasks.seasons, 168), "fp16", 1e-2, 300),
    "hours-of-a-year-bf16": Setup(partial(tasks.seasons, 8760), "bf16", 1e-2, 300),
    "transformer-bf16": Setup(tasks.character_transformer, "bf16", 3e-3, 120),
    "transformer-fp16": Setup(tasks.character_transformer, "fp16", 3e-3, 120),
    "transformer-mask-1e9-fp16": Setup(
        partial(tasks.character_transformer, -1e9), "fp16", 3e-3, 120
    ),
    "gru-bf16": Setup(tasks.character_gru, "bf16", 1e-2, 100),
    "autoencoder-bf16": Setup(tasks.autoencoder, "bf16", 3e-3, 300),
    "likelihood-underflow-fp16": Setup(partial(tasks.mixture, 20), "fp16", 3e-3, 300),
    "likelihood-bf16": Setup(partial(tasks.mixture, 20), "bf16", 3e-3, 300),
    "distances-far-from-zero-bf16": Setup(partial(tasks.prototypes, 10.0), "bf16", 3e-3, 300),
    "distances-far-from-zero-fp16": Setup(partial(tasks.prototypes, 10.0), "fp16", 3e-3, 300),
    "finite-difference-bf16": Setup(partial(tasks.derivative, 3e-3), "bf16", 3e-3, 500),
    "minilm-contrastive-bf16": Setup(tasks.minilm, "bf16", 2e-5, 25),
    "minilm-contrastive-bf16-weights": Setup(tasks.minilm, "bf16", 2e-5, 25, every),
    "minilm-search-bf16": Setup(partial(tasks.minilm, inference=True), "bf16"),
    "flan-t5-small-bf16": Setup(FLAN, "bf16", 1e-4, 15),
    "flan-t5-small-fp16": Setup(FLAN, "fp16", 1e-4, 15),
    "flan-t5-small-inference-fp16": Setup(partial(FLAN, inference=True), "fp16"),
    "flan-t5-small-inference-bf16": Setup(
        partial(FLAN, inference=True), "bf16", cast_weights=every
    ),
    "t5-small-fp16": Setup(partial(tasks.t5, "google-t5/t5-small"), "fp16", 1e-4, 15),
    "distilgpt2-bf16": Setup(GPT2, "bf16", 2e-5, 15),
    "distilgpt2-bf16-weights": Setup(GPT2, "bf16", 2e-5, 15, every),
    "distilgpt2-inference-bf16": Setup(partial(GPT2, inference=True), "bf16"),
    "dinov2-inference-fp16": Setup(tasks.dinov2, "fp16"),
    "resnet18-fp16": Setup(RESNET18, "fp16", 3e-4, 20),
    "resnet18-frozen-bf16-weights": Setup(
        partial(RESNET18, frozen=True), "bf16", 3e-3, 30, frozen_matrices
    ),
    "resnet50-from-scratch-bf16": Setup(
        partial(tasks.resnet, "resnet50", False), "bf16", 3e-4, 150
    ),
    "smollm2-bf16-weights": Setup(SMOLLM, "bf16", 2e-5, 15, every),
    "smollm2-bf16": Setup(SMOLLM, "bf16", 2e-5, 15),
}

# The earlier rule was known to be wrong on these, so they cannot be a fair test of this one.
KNOWN = {
    "smollm2-bf16-weights",
    "resnet50-from-scratch-bf16",
    "minilm-contrastive-bf16",
    "flan-t5-small-bf16",
}
HELD_OUT = sorted(random.Random(0).sample(sorted(SETUPS.keys() - KNOWN), len(SETUPS) // 3))

# Added after the held-out setups were scored. They step through the range between a healthy and a
# harmful setup, so they show where the rule draws the line, and are harder than the rest.
NEAR_THE_LINE = {
    **{
        f"bf16-weights-adamw-{lr:g}": Setup(tasks.classifier, "bf16", lr, 400, every)
        for lr in (2e-4, 5e-4, 1e-3)
    },
    **{
        f"bf16-weights-sgd-{lr:g}": Setup(tasks.classifier, "bf16", lr, 400, every, SGD)
        for lr in (3e-3, 1e-2, 5e-2)
    },
    **{
        f"features-near-{offset}-bf16": Setup(
            partial(tasks.classifier, offset, batch_norm=True), "bf16", 3e-3, 300
        )
        for offset in (10, 30, 100)
    },
    **{
        f"targets-near-{offset}-bf16": Setup(partial(tasks.regression, offset), "bf16", 3e-3, 500)
        for offset in (10, 25, 50, 100)
    },
    **{
        f"positions-to-{longest}-bf16": Setup(partial(tasks.recall, longest), "bf16", 1e-2, 200)
        for longest in (256, 384, 1024)
    },
    **{
        f"hours-to-{longest}-bf16": Setup(partial(tasks.seasons, longest), "bf16", 1e-2, 300)
        for longest in (48, 168, 720)
    },
    **{
        f"distances-near-{offset}-bf16": Setup(partial(tasks.prototypes, offset), "bf16", 3e-3, 300)
        for offset in (1, 2, 4)
    },
    **{
        f"difference-over-{step:g}-bf16": Setup(partial(tasks.derivative, step), "bf16", 3e-3, 500)
        for step in (0.01, 0.03, 0.1)
    },
}
PARTS = {name: "held-out" if name in HELD_OUT else "design" for name in SETUPS}
PARTS |= dict.fromkeys(NEAR_THE_LINE, "near-the-line")
SETUPS |= NEAR_THE_LINE
