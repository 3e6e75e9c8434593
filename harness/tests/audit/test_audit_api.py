"""What it leaves alone, what it refuses, and what it says of cost and hardware."""

import collections
import copy
import dataclasses
import functools
import itertools
import random
import threading

import audited_models as models
import numpy as np
import pytest
import torch
from torch import nn

import ampsuite
from ampsuite.compat.api import at_least
from ampsuite.compat.dispatch import KernelMode
from ampsuite.diagnose.audit import cost, hardware, kernels, sketches
from ampsuite.diagnose.audit.report import recommendation
from ampsuite.errors import UserError

needs_fp16 = pytest.mark.skipif(not at_least("2.4"), reason="needs fp16 autocast on the CPU")


def audited(model, loss, **options):
    return ampsuite.audit(model, loss, **{"precisions": "bf16", "timing_seconds": 0, **options})


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 8, max_norm=0.5)  # writes to its weight
        self.body, _ = models.healthy()
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.generator = 0, torch.Generator().manual_seed(1)

    def forward(self):
        self.calls += 1
        self.seen = self.seen + 1
        x = self.table(torch.arange(16)) + torch.rand(16, 8, generator=self.generator)
        x = self.body(x * (random.random() + np.random.rand() + self.calls))
        return (x + torch.randn_like(x)).square().mean()


@pytest.mark.parametrize("interrupted", [False, True])
def test_all_is_left_as_it_was(interrupted):
    model, outsider = Restless(), nn.BatchNorm1d(8)
    optimizer = torch.optim.Adam(model.parameters())
    model().backward()
    optimizer.step()
    model.table.weight.data.mul_(3)
    calls = itertools.count()

    def loss():
        value = model() + outsider(torch.ones(4, 8)).sum()
        if interrupted and next(calls) == 2:
            raise KeyboardInterrupt
        return value

    def state():
        tensors = {
            "weights": [model.state_dict(), outsider.state_dict(), optimizer.state_dict()["state"]],
            "gradients": [each.grad for each in (*model.parameters(), *outsider.parameters())],
            "random": [torch.get_rng_state(), model.generator.get_state()],
        }
        others = random.getstate(), np.random.get_state()[2], model.calls, set(vars(model.body))
        return copy.deepcopy(tensors), others

    tensors, others = state()
    if interrupted:  # before the verdict, so there is nothing to keep
        with pytest.raises(KeyboardInterrupt):
            audited(model, loss, optimizer=optimizer)
    else:
        assert audited(model, loss, optimizer=optimizer, timing_seconds=0.2).safe
    torch.testing.assert_close(state()[0], tensors, rtol=0, atol=0)
    assert state()[1] == others


class Holder:
    table = None


CACHE, TABLE = {}, None


def large():
    return torch.full((4, 4), 200.0) @ torch.full((4, 4), 200.0)


cached_large = functools.lru_cache(large)


class Caching(nn.Module):
    shared = None

    def __init__(self, place):
        super().__init__()
        self.linear, self.place = nn.Linear(4, 4), place
        self.nested, self.holder = {"tables": [], "calls": torch.zeros(())}, Holder()
        self.recent = collections.deque(maxlen=1)

    def table(self):
        global TABLE
        if self.place == "global":
            TABLE = large() if TABLE is None else TABLE
        elif self.place == "class":
            Caching.shared = large() if Caching.shared is None else Caching.shared
        elif self.place == "object":
            self.holder.table = large() if self.holder.table is None else self.holder.table
        elif self.place == "global-dict" and not CACHE:
            CACHE["table"] = large()
        elif self.place == "list" and not self.nested["tables"]:
            self.nested["tables"].append(large())
        elif self.place == "deque" and not self.recent:
            self.recent.append(large())
        return cached_large() if self.place == "lru_cache" else self.cached()[0]

    def cached(self):
        places = TABLE, self.shared, self.holder.table, *CACHE.values(), *self.nested["tables"]
        return [each for each in (*places, *self.recent) if each is not None]

    def forward(self, x):
        self.nested["calls"] += 1
        return self.linear(x) * (self.table()[0] / 1e5)


@needs_fp16
@pytest.mark.parametrize(
    "place", ["list", "deque", "object", "class", "global", "global-dict", "lru_cache"]
)
def test_a_table_that_the_reference_cached_does_not_hide_an_overflow(place):
    x, model, log = models.seeded(8, 4), Caching(place), []

    def loss():
        log.append("called")
        return model(x).square().mean()

    assert audited(model, loss, precisions="fp16")["fp16"].before.fault == "overflow"
    assert not model.cached() and not cached_large.cache_info().currsize
    assert model.nested["calls"] == 0 and log


def test_a_cache_that_cannot_be_reset_is_refused():
    x, model, hidden = models.seeded(8, 4), nn.Linear(4, 4), threading.local()

    def loss():
        if not hasattr(hidden, "table"):
            hidden.table = large()
        return (model(x) * hidden.table[0]).mean()

    with pytest.raises(UserError, match=r"test_audit_api.py:\d+ runs only on the first call"):
        audited(model, loss)


def test_a_batch_that_the_loss_changes_in_place_is_put_back():
    x, model = models.seeded(), nn.Linear(8, 1)
    assert audited(model, lambda: model(x.mul_(2)).square().mean()).safe
    assert torch.equal(x, models.seeded())


def test_bad_input_names_its_cause():
    model, loss = models.healthy()
    x, batches = models.seeded(), itertools.count(1)
    refused = {
        "must be a torch.nn.Module": lambda: audited(loss, model),
        "must be a function.*got Tensor": lambda: audited(model, loss()),
        "no arguments.*batch": lambda: audited(model, lambda batch: loss()),
        "does not run the model": lambda: audited(nn.Linear(1, 1), loss),
        "already nan in fp32": lambda: audited(model, lambda: loss() * torch.nan),
        "gradient of .* not finite in fp32": lambda: audited(model, lambda: (loss() * 0).sqrt()),
        r"fails in fp32 at test_audit_api.py:\d+": lambda: audited(model, lambda: model(x.T)),
        "another result each time": lambda: audited(model, lambda: loss() * next(batches)),
        "unknown precision 'fp8'": lambda: audited(model, loss, precisions="fp8"),
        "lazy": lambda: audited(nn.LazyLinear(2), loss),
        "on meta": lambda: audited(nn.Linear(1, 1, device="meta"), loss),
        "none of the model's": lambda: audited(model, loss, optimizer=torch.optim.SGD([x], 0.1)),
    }
    for message, call in refused.items():
        with pytest.raises(UserError, match=message):
            call()


def test_updates_that_would_round_away():
    model = nn.Linear(8, 2, bias=False)
    model.weight.data = torch.tensor([[1.0] * 8, [1e-3] * 8])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    report = audited(model, lambda: model(torch.ones(1, 8)).sum(), optimizer=optimizer)
    assert report["bf16"].updates.by_weight == {"weight": 0.5}


def test_what_a_step_costs():
    x = models.seeded()

    class Half(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                x = self[0](x)
            return self[1](x)

    model = Half(nn.Linear(8, 8, bias=False), nn.Linear(8, 3, bias=False))
    found = audited(model, lambda: model(x).square().mean(), timing_seconds=0.5)["bf16"].cost
    # The first layer's input needs no gradient, so it has two products to the second's three.
    assert found.share_in_16_bits == pytest.approx(3 * 24 / (3 * 24 + 2 * 64))
    assert found.weight_copy_bytes == 2 * 24
    assert [(each.module, each.sizes) for each in found.odd_shapes] == [("1", [8, 3])]
    assert found.time.pairs >= 3 and found.time.low <= found.time.ratio <= found.time.high
    assert found.peak_bytes > 0 and found.fp32_peak_bytes > 0


def test_a_cpu_without_the_dtype_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(hardware.gpus, "native_on_the_cpu", lambda: ["fp32"])
    monkeypatch.setattr(cost, "_flops_a_second", lambda precision: 1.0)
    x, model = models.seeded(128, 256), nn.Linear(256, 256)
    report = audited(model, lambda: model(x).float().square().mean(), timing_seconds=30)
    found = report["bf16"]
    assert (found.cost.not_measured, found.widened_kernels) == ("too-slow", True)
    assert "has no bf16 arithmetic" in str(report)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert found.before.loss == pytest.approx(model(x).float().square().mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("capability", "native", "tensor_cores", "advice"),
    [
        ((6, 0), False, False, "Use fp16"),
        ((7, 5), False, False, "Use fp16"),
        ((8, 0), True, True, "Use bf16."),
    ],
)
def test_the_advice_follows_the_gpu(monkeypatch, capability, native, tensor_cores, advice):
    report = audited(*models.healthy())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    gpu = hardware.device_info(torch.device("cuda:0"))
    assert (gpu.computes_in("bf16"), gpu.has_tensor_cores("bf16")) == (native, tensor_cores)
    assert gpu.has_tensor_cores("fp16") == (capability >= (7, 0)) and not gpu.lacks("bf16")
    found = report["bf16"]
    costs = {
        n: dataclasses.replace(found.cost, native=gpu.computes_in(n)) for n in ("fp16", "bf16")
    }
    both = {n: dataclasses.replace(found, name=n, cost=each) for n, each in costs.items()}
    on_gpu = dataclasses.replace(report, evidence="gpu", precisions=both)
    assert recommendation(on_gpu).startswith(advice)


def test_on_a_gpu_dropout_drops_nothing():
    x = torch.ones(100, requires_grad=True)
    with KernelMode(lambda call: kernels.without_dropout(call).run()):
        output, _ = torch.native_dropout(x, 0.5, True)
        output.sum().backward()
    assert torch.equal(output, x) and torch.equal(x.grad, x)


def test_a_precision_that_torch_lacks_is_not_called_safe(monkeypatch):
    monkeypatch.setattr(hardware.DeviceInfo, "autocasts_to", lambda self, dtype: False)
    report = audited(*models.healthy())
    assert not report.safe and "bf16: not audited" in str(report)


@pytest.mark.parametrize("shape", [(7,), (300, 512), (2100, 512)])
def test_sketches_keep_distances(shape):
    torch.manual_seed(0)
    wanted = torch.randn(shape) + 3
    moved = wanted + 0.1 * torch.randn(shape) + 0.1
    ours, theirs = (sketches.sketch(each, sketches.FINE) for each in (moved, wanted))
    assert ours.error(theirs) == pytest.approx(
        float((moved - wanted).norm() / wanted.norm()), rel=0.2
    )


@pytest.mark.parametrize(("precision", "is_slow"), [("fp16", True), ("bf16", False)])
def test_fp16_convolutions_are_not_waited_for_on_a_cpu_that_has_fp16(
    monkeypatch, precision, is_slow
):
    monkeypatch.setattr(hardware.gpus, "native_on_the_cpu", lambda: ["fp32", "fp16", "bf16"])
    monkeypatch.setattr(cost, "_convolution_flops_a_second", lambda: 1.0)
    monkeypatch.setattr(kernels, "_WORTH_WIDENING", 0)
    x, model = models.seeded(8, 36).view(2, 4, 6, 6), nn.Conv2d(4, 4, 3)
    options = {"precisions": precision, "timing_seconds": 0.5}
    found = audited(model, lambda: model(x).float().square().mean(), **options)[precision]
    assert found.safe and found.widened_kernels == is_slow
    assert found.cost.not_measured == ("too-slow" if is_slow else None)
