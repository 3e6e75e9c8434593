"""Safe means that training goes as well as in fp32."""

import math

import audited_models as models
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ampsuite
from ampsuite.compat.api import at_least

pytestmark = pytest.mark.skipif(not at_least("2.4"), reason="needs fp16 autocast on the CPU")


def audited(model, loss, precision="bf16", **options):
    return ampsuite.audit(model, loss, precisions=precision, timing_seconds=0, **options)[precision]


def with_weights_in(dtype):
    x = models.seeded(64)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)).to(dtype)
    return models.classified(model, x)


def gain(model, loss, lr):
    """How far 30 steps under bf16 autocast lower the loss."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr), []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return (losses[0] - losses[-1]).item()


@pytest.mark.parametrize(("lr", "safe"), [(5e-5, False), (1e-2, True)])
def test_the_verdict_on_bf16_weights_predicts_their_training(lr, safe):
    model, loss = with_weights_in(torch.bfloat16)
    found = audited(model, loss, optimizer=torch.optim.AdamW(model.parameters(), lr))
    assert found.before.fault == (None if safe else "lost-updates")
    wanted = gain(*with_weights_in(torch.float32), lr)
    assert (gain(model, loss, lr) > 0.8 * wanted) == safe
    model, loss = with_weights_in(torch.bfloat16)
    exec(found.code, {"model": model})
    assert gain(model, loss, lr) > 0.8 * wanted


def test_16_bit_weights_are_judged_with_no_optimizer_too():
    model, loss = with_weights_in(torch.bfloat16)
    model[0].requires_grad_(False)
    report = ampsuite.audit(model, loss, precisions="bf16", timing_seconds=0)
    assert not report.safe and "AdamW at 2e-05 was assumed" in str(report)
    with report["bf16"].apply(model):
        assert [model[0].weight.dtype, model[2].weight.dtype] == [torch.bfloat16, torch.float32]
        assert audited(model, loss).safe  # frozen weights lose no updates
    assert model[2].weight.dtype is torch.bfloat16


def test_a_batch_in_16_bits_leaves_no_fp32_step_to_time():
    model, _ = with_weights_in(torch.bfloat16)
    model, loss = models.classified(model, models.seeded().bfloat16())
    cost = ampsuite.audit(model, loss, precisions="bf16", timing_seconds=30)["bf16"].cost
    assert cost.not_measured == "no-fp32"
    assert cost.weight_copy_bytes == 2 * sum(each.numel() for each in model.parameters())


def test_a_warm_up_is_judged_at_its_full_rate():
    model, loss = with_weights_in(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    assert audited(model, loss, optimizer=optimizer).before.fault == "lost-updates"


def test_an_optimizer_that_saves_up_what_rounds_away_is_safe():
    class Compensated(torch.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                for weight in group["params"]:
                    exact = self.state[weight].setdefault("exact", weight.detach().float().clone())
                    weight.data.copy_(exact.sub_(group["lr"] * weight.grad.sign().float()))

    model, loss = with_weights_in(torch.bfloat16)
    assert not audited(model, loss, optimizer=torch.optim.Adam(model.parameters(), 1e-4)).safe
    assert audited(model, loss, optimizer=Compensated(model.parameters(), {"lr": 1e-4})).safe


def test_fp16_weights_are_not_safe_since_a_scaler_refuses_them():
    x = models.seeded().half() * 100
    model = nn.Sequential(models.scaled(nn.Linear(8, 8), 1e3), nn.Linear(8, 4)).half()
    model, loss = models.classified(model, x)
    found = audited(model, loss, "fp16")
    assert (found.before.fault, found.plan.fp32_weights) == ("fp16-weights", True)
    assert found.keep_in_fp32 == ["0", "1"]  # it overflows too
    with found.apply(model), torch.autocast("cpu", dtype=torch.float16):
        assert loss().item() == pytest.approx(found.before.fp32_loss)


@pytest.mark.parametrize("faint", [nn.Linear, lambda *_: nn.LayerNorm(8)])
def test_a_gradient_that_is_missing_in_16_bits_is_lost(faint):
    x, model = models.seeded(), nn.ModuleList([nn.Linear(8, 8), faint(8, 8)])

    def loss():
        hidden = model[0](x)
        side = model[1](hidden)
        side = side if hidden.dtype is torch.float32 else side.detach()
        return hidden.square().mean() + 1e-3 * side.exp().mean()

    found = audited(model, loss)
    assert found.before.fault == "lost-gradients" and "1.weight" in found.before.lost_gradients


class Rotary(nn.Module):
    """A small branch that reads positions, beside a large one that does not."""

    def __init__(self):
        super().__init__()
        self.angles = nn.Linear(1, 8, bias=False).requires_grad_(False)
        self.small, self.large = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.large(x[:, 1:]) + 0.02 * self.small(self.angles(x[:, :1]).sin())


@pytest.mark.parametrize(("longest", "kept"), [(8, []), (8000, ["angles"])])
def test_one_wrong_gradient_counts_though_the_loss_and_the_whole_gradient_hold(longest, kept):
    x = torch.cat([torch.linspace(0, longest, 64)[:, None], models.seeded(64)], 1)
    found = audited(*models.classified(Rotary(), x))
    assert found.before.loss_error < 0.01 and found.before.gradient_error < 0.05
    assert found.keep_in_fp32 == kept
    assert found.safe or found.before.excess.name == "small.weight"


def test_a_fused_projection_is_judged_part_by_part():
    x, positions = models.seeded(64), torch.linspace(0, 8000, 64)[:, None]
    model = nn.Linear(8, 24)

    def loss():
        query, key, value = model(x).chunk(3, 1)
        return (value + key + 0.02 * query * (positions @ torch.ones(1, 8)).sin()).square().mean()

    assert audited(model, loss).before.excess.name == "weight[0:8]"


def test_a_deep_network_that_amplifies_any_small_change_is_safe():
    x = models.seeded(16)
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(24)]
    model = nn.Sequential(nn.Linear(8, 32), *sum(blocks, ()), nn.Linear(32, 4))
    found = audited(*models.classified(model, x))
    assert found.safe and found.before.gradient_error > 0.5


def test_the_noise_that_one_batch_shows_is_that_between_batches():
    batches, model = models.seeded(64 * 40).view(40, 64, 8), nn.Linear(8, 64)

    def loss(x):
        return (model(x) - 3).square().mean(1).mean()

    gradients = torch.stack(
        [
            torch.cat([g.flatten() for g in torch.autograd.grad(loss(x), [*model.parameters()])])
            for x in batches
        ]
    )
    scatter = math.sqrt(gradients.var(0).sum()) / gradients[0].norm().item()
    noise = audited(model, lambda: loss(batches[0])).before.gradient_noise
    assert scatter / 2 < noise < 2 * scatter


@pytest.mark.parametrize("kind", ["fitted", "cancelling", "at-its-optimum"])
def test_a_loss_or_a_gradient_near_zero_raises_no_alarm(kind):
    x, model = models.seeded(64), nn.Linear(8, 1)
    exact, noise = model(x).detach(), torch.randn(64, 1)
    features = F.pad(x, (0, 1), value=1.0)
    noise -= features @ torch.linalg.lstsq(features, noise).solution
    loss = {
        "fitted": lambda: F.mse_loss(model(x), exact),
        "cancelling": lambda: (model(x) * 10 - 10 * exact.mean()).mean(),
        "at-its-optimum": lambda: F.mse_loss(model(x), exact + noise),
    }[kind]
    assert audited(model, loss).safe


def test_a_matrix_whose_true_gradient_is_zero_raises_no_alarm():
    x, shift = models.seeded(), nn.Embedding(1, 8)
    model = nn.ModuleList([shift, nn.Linear(8, 8), nn.BatchNorm1d(8)])
    assert audited(model, lambda: model[2](model[1](x + shift.weight)).exp().mean()).safe


def test_large_sums_that_cancel_are_not_taken_for_noise():
    x, model = models.seeded(), nn.Sequential(models.scaled(nn.Linear(8, 8), 2, bias=100))
    found = audited(model, lambda: model(x).square().mean() - model(x).mean().square())
    assert (found.before.fault, found.keep_in_fp32) == ("gradients", ["0"])


@pytest.mark.parametrize(("offset", "fault"), [(0, None), (500, "outputs")])
def test_inference_outputs_are_judged_by_their_spread(offset, fault):
    x, model = models.seeded(), models.scaled(nn.Linear(8, 4), 1, bias=offset)
    assert audited(model, lambda: model(x)).before.fault == fault


def test_a_loss_with_no_backward_is_judged_by_its_value():
    x, model = models.seeded(), nn.Linear(8, 8)
    variance = torch.no_grad()(lambda: (y := model(x) + 30).square().mean() - y.mean().square())
    assert audited(model, variance).before.fault == "loss"
