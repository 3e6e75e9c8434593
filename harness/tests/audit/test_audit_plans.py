import contextlib
import copy
import functools
import itertools
import math
import pickle
import types

import audited_models as models
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ampsuite
from ampsuite.compat.api import at_least
from ampsuite.diagnose.audit import search

pytestmark = pytest.mark.skipif(not at_least("2.4"), reason="needs fp16 autocast on the CPU")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def audited(model, loss, precision="fp16", **options):
    return ampsuite.audit(model, loss, precisions=precision, timing_seconds=0, **options)[precision]


def holds(model, loss, precision, wanted):
    """By torch alone."""
    model.zero_grad()
    with torch.autocast("cpu", dtype=DTYPES[precision]):
        value = loss()
    value.backward()
    finite = all(each.grad.isfinite().all() for each in model.parameters())
    return finite and value.item() == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize(
    ("make", "precision", "fault", "kept"),
    [
        (functools.partial(models.stack, 3, (0, 2)), "fp16", "overflow", ["0.down", "2.down"]),
        (models.residual_sum, "fp16", "overflow", ["0.right"]),
        (models.functional, "fp16", "overflow", ["1"]),
        (models.together, "fp16", "overflow", ["1", "2"]),
        (models.in_backward, "fp16", "backward-overflow", ["0"]),
        (models.regression, "bf16", "coarse-targets", ["2"]),
    ],
)
def test_the_plan_holds_and_no_layer_of_it_is_spare(make, precision, fault, kept):
    model, loss = make()
    wanted = loss().item()
    found = audited(model, loss, precision)
    assert (found.safe, found.before.fault, found.keep_in_fp32) == (False, fault, kept)
    assert found.after.fault is None
    with found.apply(model):
        assert holds(model, loss, precision, wanted)
    for spare in kept:
        with type(found.plan)([name for name in kept if name != spare]).apply(model):
            assert not holds(model, loss, precision, wanted)


def test_the_printed_code_and_a_dropped_handle_both_keep_the_plan():
    model, loss = models.together()
    wanted = loss().item()
    report = ampsuite.audit(model, loss, precisions="fp16", timing_seconds=0)
    assert report["fp16"].code == report.to_json()["precisions"]["fp16"]["code"]
    exec(report["fp16"].code, {"model": model})
    assert holds(model, loss, "fp16", wanted)
    model, loss = models.together()
    report["fp16"].apply(model)
    assert holds(model, loss, "fp16", wanted)
    for double in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(double[2].weight)
        assert not torch.equal(double(torch.ones(1, 8)), model(torch.ones(1, 8)))


@pytest.mark.parametrize("pasted", [True, False])
def test_a_data_parallel_replica_keeps_the_plan_and_runs_its_own_weights(pasted):
    model, loss = models.together()
    found = audited(model, loss)
    exec(found.code, {"model": model}) if pasted else found.apply(model)
    replica = model[1]._replicate_for_data_parallel()  # as `torch.nn.parallel.replicate` does
    replica.weight, replica.bias = torch.eye(8) * 1e6, None
    with torch.autocast("cpu", dtype=torch.float16):
        assert torch.equal(replica(torch.ones(8).half()), torch.full((8,), 1e6))


def test_the_printed_code_turns_autocast_off_on_the_device_of_the_tensors(monkeypatch):
    model, loss = models.together()
    exec(audited(model, loss).code, {"model": model})
    turned_off = []

    def autocast(device, enabled):
        turned_off.append((device, enabled))
        return contextlib.nullcontext()

    monkeypatch.setattr(torch, "autocast", autocast)
    model.to("meta")(torch.ones(8, device="meta"))
    assert set(turned_off) == {("meta", False)}


def test_functional_code_is_placed_at_its_line():
    found = audited(*models.functional())
    (line,) = found.narrower.lines
    assert (line.module, found.narrower.keep_in_fp32) == ("1", [])
    assert (found.overflows[0].op, found.overflows[0].at) == ("mm", line)
    assert "query @ key.T" in models.source(line)


def test_a_line_of_the_loss_is_kept_where_no_module_helps():
    model, loss = models.in_the_loss()
    wanted = loss().item()
    found = audited(model, loss)
    (line,) = found.plan.lines
    assert (found.keep_in_fp32, line.module) == ([], None)
    assert "features @ features.T" in models.source(line)
    with found.apply(model):
        assert holds(model, loss, "fp16", wanted)
    assert not holds(model, loss, "fp16", wanted)


def test_a_healthy_model_needs_no_plan_and_few_passes():
    model, loss = models.healthy()
    calls = []
    for precision in DTYPES:
        calls.clear()
        found = audited(model, lambda: calls.append(1) or loss(), precision)
        assert found.safe and not found.plan and found.after is None and found.code == ""
        assert len(calls) == found.passes + 2 <= 10


def test_the_search_does_not_grow_with_the_model():
    small, large = (audited(*models.stack(depth, hot=(1,))) for depth in (2, 8))
    assert small.keep_in_fp32 == large.keep_in_fp32 == ["1.down"]
    assert large.passes <= small.passes + 1


@pytest.mark.parametrize("stop", ["timed-out", "interrupted"])
@pytest.mark.parametrize(("trials", "kept"), [(0, []), (2, ["0.down", "1.down"])])
def test_a_search_that_is_stopped_keeps_what_it_knows(monkeypatch, stop, trials, kept):
    ticks = itertools.count()

    def clock():  # is read once at the start, and once before each trial
        if next(ticks) <= trials:
            return 0
        if stop == "interrupted":
            raise KeyboardInterrupt
        return search.TIME_LIMIT_SECONDS

    monkeypatch.setattr(search, "time", types.SimpleNamespace(monotonic=clock))
    report = ampsuite.audit(*models.stack(2, hot=(0, 1)), timing_seconds=0)
    found = report["fp16"]
    assert (found.safe, found.search, found.keep_in_fp32) == (False, stop, kept)
    assert found.plan_works == bool(kept) and report["bf16"].safe
    assert report.interrupted == (stop == "interrupted")
    assert ("a smaller plan may exist" if kept else "before it found a plan") in str(report)


def test_targets_that_bf16_cannot_hit_show_before_training():
    found = audited(*models.regression(trained=False), "bf16")
    assert (found.before.fault, found.keep_in_fp32) == ("coarse-targets", ["2"])
    assert found.before.loss_error < 0.01
    assert audited(*models.regression(offset=0.0, trained=False), "bf16").safe


def test_a_gradient_that_no_scale_saves():
    found = audited(*models.vanishing())
    assert (found.before.lost_gradients, found.keep_in_fp32) == (["faint.weight"], ["faint"])


def test_the_scales_that_are_reported_work_and_the_next_does_not():
    model, plain = models.classified(nn.Linear(8, 4), models.seeded())
    found = audited(model, lambda: plain() * 1e-7)

    def gradient(scale):
        with torch.autocast("cpu", dtype=torch.float16):
            value = plain() * 1e-7
        return torch.autograd.grad(value * scale, model.weight)[0] / scale

    wanted, ranges = torch.autograd.grad(plain() * 1e-7, model.weight)[0], found.gradients
    assert found.safe and ranges.underflow_unscaled > 0.9 and ranges.underflow_scaled == 0
    for scale in (ranges.lowest_scale, ranges.highest_scale):
        assert (gradient(scale) - wanted).norm() < 0.02 * wanted.norm()
    assert not gradient(2 * ranges.highest_scale).isfinite().all()
    assert ranges.lowest_scale > 1 and found.passes + 2 <= 10


def test_no_plan_is_said_plainly():
    model, loss = models.classified(models.Stubborn(), models.seeded())
    found = audited(model, loss)
    assert not found.plan_works and found.before.fp32_loss < 10
    assert "mul_(1e6)" in models.source(found.overflows[0].at)
    with pytest.raises(ValueError, match="no plan"):
        found.apply(model)


def test_an_error_in_16_bits_is_a_finding():
    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(x > 1, -1e9).softmax(-1)

    found = audited(*models.classified(nn.Sequential(nn.Linear(8, 4), Masked()), models.seeded()))
    assert (found.before.fault, found.keep_in_fp32) == ("raises", ["1"])
    assert "masked_fill" in models.source(found.before.raised_at)


@pytest.mark.parametrize(("gain", "kept"), [(1, []), (1e6, ["side"])])
def test_inference_with_nested_and_masked_outputs(gain, kept):
    x, model = models.seeded(), models.Nested(gain)
    found = audited(model, torch.inference_mode()(lambda: model(x)))
    assert (found.safe, found.keep_in_fp32, found.gradients) == (not kept, kept, None)


def test_a_tied_layer_that_is_called_twice_is_named_once():
    x = models.seeded()
    shared = models.Block(1e6)
    found = audited(*models.classified(nn.Sequential(shared, shared, nn.Linear(8, 4)), x))
    assert found.keep_in_fp32 == ["0.down"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers(reentrant):
    model, _ = models.stack(1, hot=(0,))
    x = models.seeded().requires_grad_()
    found = audited(model, lambda: checkpoint(model, x, use_reentrant=reentrant).square().mean())
    assert found.keep_in_fp32 == ["0.down"] and x.grad is None


def test_the_reference_is_fp32_despite_the_models_own_autocast():
    model, loss = models.together()
    found = audited(model, torch.autocast("cpu", dtype=torch.float16)(loss), "bf16")
    assert found.before.fp32_loss == pytest.approx(loss().item())
    assert found.keep_in_fp32 == ["1", "2"] and found.other_dtype_ran


def test_every_batch_counts():
    x = models.seeded()
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    calm, wild = (models.classified(model, each)[1] for each in (x, x * 1e5))
    assert audited(model, calm).safe
    assert audited(model, [calm, wild]).keep_in_fp32 == ["0"]


def test_cudas_policy_is_marked_and_gives_no_figure():
    x, model = models.seeded(), nn.Sequential(models.scaled(nn.Linear(8, 8), 300))

    def loss():
        return model(x).pow(2).mean().log()

    assert not audited(model, loss).safe  # the CPU leaves `pow` in fp16
    report = ampsuite.audit(model, loss, precisions="fp16", emulate_cuda=True)
    cost = report["fp16"].cost
    assert report.safe and report.evidence == "emulated" and "emulated" in str(report)
    assert (cost.time, cost.peak_bytes, cost.native) == (None, None, None)


def test_headroom_and_where_error_grows():
    x = models.seeded()
    layers = nn.Linear(8, 8), models.scaled(nn.Linear(8, 8), 1, bias=500), nn.LayerNorm(8)
    model = nn.Sequential(*layers)
    found = audited(model, torch.no_grad()(lambda: model(x)))
    peak = model[:2](x).max().item()
    assert math.isclose(found.layers[1].headroom, 65504 / peak, rel_tol=0.01)
    assert found.error_grows_at == "2"


def test_a_layer_at_the_brink_joins_a_plan_but_makes_none():
    def brink(gain):
        model, loss = models.stack(2, hot=(0,) if gain else ())
        models.scaled(model[1].down, 0, bias=65000).bias.data[::2] = 0
        return audited(model, loss)

    assert brink(gain=False).safe
    found = brink(gain=True)
    assert (found.keep_in_fp32, found.at_the_brink) == (["0.down", "1.down"], ["1.down"])


def test_an_overflow_that_dropout_hid_is_found_on_another_draw():
    class Sometimes(models.Block):
        def forward(self, x):
            return super().forward(x) if F.dropout(torch.ones(()), 0.5) else x

    x = models.seeded()
    model, loss = models.classified(nn.Sequential(models.Block(1e6), Sometimes(1e6)), x)
    hidden = next(
        s for s in range(9) if torch.manual_seed(s) and not F.dropout(torch.ones(()), 0.5)
    )
    torch.manual_seed(hidden)
    assert audited(model, loss).keep_in_fp32 == ["0.down", "1.down"]
