"""An op gets operands of two dtypes, and autocast does not cast them

Autocast casts the inputs of a list of ops, and only inside its region. An indexed assignment and an
in-place op are never on that list, and outside the region nothing is cast. Each kernel words the
refusal in its own way. The fix is one cast, where the two dtypes meet.
"""

import copy
import itertools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.loop import train
from ampsuite.models.toy import adam, regression, sgd

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def fit(run: Run, criterion: Loss) -> Steps:
    model, batches = regression(run)
    scaler = run.scaler()
    yield from train(run, model, batches, sgd(model), scaler, criterion)


def assigns_fp32_targets(run: Run) -> Steps:
    def criterion(prediction: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        targets, rows = torch.zeros_like(prediction), torch.arange(len(y))
        targets[rows] = y
        return mse_loss(prediction, targets)

    yield from fit(run, criterion)


def casts_the_targets(run: Run) -> Steps:
    def criterion(prediction: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        targets, rows = torch.zeros_like(prediction), torch.arange(len(y))
        targets[rows] = y.to(targets.dtype)
        return mse_loss(prediction, targets)

    yield from fit(run, criterion)


def fills_an_fp32_cache(run: Run) -> Steps:
    def criterion(prediction: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        cache = torch.zeros(len(y), 1, device=y.device)
        cache.index_copy_(0, torch.arange(len(y), device=y.device), prediction)
        return mse_loss(cache, y)

    yield from fit(run, criterion)


def makes_the_cache_to_match(run: Run) -> Steps:
    def criterion(prediction: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        cache = torch.zeros(len(y), 1, device=y.device, dtype=prediction.dtype)
        cache.index_copy_(0, torch.arange(len(y), device=y.device), prediction)
        return mse_loss(cache, y)

    yield from fit(run, criterion)


def with_a_metric(run: Run, metric: Loss) -> Steps:
    model, batches = regression(run)
    optimizer, scaler = sgd(model), run.scaler()
    for x, y in batches:
        optimizer.zero_grad()
        with run.autocast():
            prediction = model(x)
            loss = mse_loss(prediction, y)
        metric(prediction, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss


def multiplies_after_the_region(run: Run) -> Steps:
    yield from with_a_metric(run, metric=lambda out, y: torch.bmm(out[:, None], y[:, None]))


def casts_after_the_region(run: Run) -> Steps:
    yield from with_a_metric(run, metric=lambda out, y: torch.bmm(out[:, None].float(), y[:, None]))


def scores_16_bits_against_fp32(run: Run) -> Steps:
    yield from with_a_metric(
        run, metric=lambda out, y: binary_cross_entropy(out.sigmoid(), y.sigmoid())
    )


def scores_in_fp32(run: Run) -> Steps:
    yield from with_a_metric(
        run, metric=lambda out, y: binary_cross_entropy(out.float().sigmoid(), y.sigmoid())
    )


def export_midway(run: Run, for_export: Callable[[nn.Module], nn.Module]) -> Steps:
    model, batches = regression(run)
    steps = itertools.count()
    for loss in train(run, model, batches, adam(model), run.scaler(enabled=False)):
        if next(steps) == 3:
            for_export(model).to(run.dtype)
        yield loss


def casts_the_live_model(run: Run) -> Steps:
    yield from export_midway(run, for_export=lambda model: model)


def casts_a_copy(run: Run) -> Steps:
    yield from export_midway(run, for_export=copy.deepcopy)


def on_frozen_features(run: Run, features_dtype: torch.dtype) -> Steps:
    model, batches = regression(run)
    encoder = nn.Linear(8, 8).requires_grad_(False).to(run.device, run.dtype)
    optimizer = sgd(model)
    for x, y in batches:
        optimizer.zero_grad()
        features = encoder(x.to(run.dtype)).to(features_dtype)
        loss = mse_loss(model(features), y)
        loss.backward()
        optimizer.step()
        yield loss


def feeds_16_bit_features(run: Run) -> Steps:
    yield from on_frozen_features(run, features_dtype=run.dtype)


def feeds_fp32_features(run: Run) -> Steps:
    yield from on_frozen_features(run, features_dtype=torch.float32)


def after_a_frozen_filter(run: Run, input_dtype: torch.dtype) -> Steps:
    model, batches = regression(run)
    smooth = nn.Conv1d(1, 1, 1, bias=False).requires_grad_(False).to(run.device, run.dtype)
    nn.init.ones_(smooth.weight)
    filtered = ([smooth(x[:, None].to(input_dtype))[:, 0], y] for x, y in batches)
    scaler = run.scaler()
    yield from train(run, model, filtered, sgd(model), scaler)


def convolves_fp32_input(run: Run) -> Steps:
    yield from after_a_frozen_filter(run, input_dtype=torch.float32)


def convolves_16_bit_input(run: Run) -> Steps:
    yield from after_a_frozen_filter(run, input_dtype=run.dtype)


CASE = Case(
    Scenario(
        "left-autocast",
        multiplies_after_the_region,
        casts_after_the_region,
        doc="A metric multiplies the 16-bit prediction by the fp32 target after the region.",
        cause="dtype-mismatch",
        fix="Call `.float()` on the prediction before using it outside the autocast region.",
        expect=symptoms.mixed_dtypes("<lambda>"),
        steps=12,
    ),
    Scenario(
        "indexed-assignment",
        assigns_fp32_targets,
        casts_the_targets,
        doc="`zeros_like` takes the prediction's 16 bits, and fp32 values are assigned into it.",
        cause="dtype-mismatch",
        fix="Cast the values to the destination's dtype before assigning them.",
        expect=Raises(RuntimeError, "source and destination dtypes match", "criterion"),
        steps=12,
    ),
    Scenario(
        "fp32-cache",
        fills_an_fp32_cache,
        makes_the_cache_to_match,
        doc="A cache is made with the default dtype, and 16-bit values are copied into it.",
        cause="dtype-mismatch",
        fix="Create the cache in the dtype of the values that go into it.",
        expect=symptoms.mixed_dtypes("criterion"),
        steps=12,
    ),
    Scenario(
        "cast-encoder",
        feeds_16_bit_features,
        feeds_fp32_features,
        doc="A frozen encoder is loaded in 16 bits, and feeds an fp32 model without autocast.",
        cause="dtype-mismatch",
        fix="Cast the encoder's output to fp32 before the fp32 model.",
        expect=symptoms.mixed_dtypes("forward"),
    ),
    Scenario(
        "fp32-input",
        convolves_fp32_input,
        convolves_16_bit_input,
        doc="A convolution was cast to 16 bits and its input was not.",
        cause="dtype-mismatch",
        fix="Cast the input to the convolution's dtype.",
        expect=Raises(RuntimeError, "should be the same|expected scalar type", "_conv_forward"),
        steps=12,
    ),
    Scenario(
        "loss-outside",
        scores_16_bits_against_fp32,
        scores_in_fp32,
        doc="A loss is computed after the region, from a 16-bit output and an fp32 target.",
        cause="dtype-mismatch",
        fix="Call `.float()` on the output before computing a loss outside the autocast region.",
        expect=Raises(RuntimeError, "Found dtype Float but expected", "binary_cross_entropy"),
        steps=12,
    ),
    Scenario(
        "optimizer-state",
        casts_the_live_model,
        casts_a_copy,
        doc="The model is cast in place after some steps, and Adam's averages stay fp32.",
        cause="dtype-mismatch",
        fix="Cast a copy of the model, and leave the one that trains in fp32.",
        expect=Raises(RuntimeError, "expected dtype|same dtype", ".*"),
        needs=[needs.torch_from("2.1", "an Adam that refuses mixed dtypes")],
        steps=12,
    ),
    sources=[
        "https://github.com/open-mmlab/mmdetection/issues/11416",
        "https://github.com/pytorch/torchtitan/issues/1137",
    ],
)
