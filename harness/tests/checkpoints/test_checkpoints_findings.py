import argparse
import json
from math import inf, nan

import pytest
import torch
from typer.testing import CliRunner

from ampsuite.cli import build_app
from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint

needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="the CPU has a scaler from torch 2.3"
)


def test_a_healthy_checkpoint_is_read_whole(trained, saved):
    inspection = inspect_checkpoint(saved(trained))
    assert inspection.findings == []
    assert (inspection.tensors, inspection.optimizers, inspection.scales) == (19, 1, [1024.0])


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("0.weight", "nonfinite-weights"),
        ("1.bias", "nonfinite-weights"),
        ("1.running_var", "norm-stats-poisoned"),
    ],
)
def test_one_bad_value_is_found_and_named(trained, saved, key, cause, value):
    trained["model"][key].view(-1)[3] = value
    (finding,) = inspect_checkpoint(saved(trained)).findings
    assert finding.cause == cause
    assert finding.where[0].startswith(f"model/{key}: 1 ")


def test_optimizer_state(trained, saved):
    trained["optimizer"]["state"][2]["exp_avg_sq"][:2] = inf
    (finding,) = inspect_checkpoint(saved(trained)).findings
    assert "optimizer's state" in finding.message
    assert finding.where == ["optimizer/state/2/exp_avg_sq: 2 +inf of 8"]


def test_fused_momentum_is_blamed_only_beside_finite_weights(trained, causes):
    trained["optimizer"] = {
        "state": {0: {"momentum_buffer": torch.tensor([nan])}},
        "param_groups": [{"fused": True, "momentum": 0.9, "params": [0]}],
    }
    assert causes(trained) == ["fused-momentum-uninitialised"]
    trained["model"]["0.weight"][0] = nan
    assert set(causes(trained)) == {"nonfinite-weights"}


def test_the_root_cause_comes_before_the_collapse(trained, causes):
    trained["scaler"]["scale"] = 0.0
    trained["model"]["0.bias"][0] = nan
    assert causes(trained) == ["nonfinite-weights", "scale-collapse"]


def test_deliberate_infinities_are_no_alarm(trained, causes):
    causal = torch.full((6, 6), -inf).triu(1)
    trained["model"] |= {
        "attn.bias": causal,
        "attn.slopes": causal + torch.randn(6, 6),
        "head.token_mask": torch.tensor([1.0, 1, 1, 1, 1, 1, -inf]),
        "neg": torch.tensor(-inf),
        "observer.min_val": torch.tensor(inf),
    }
    trained |= {
        "best_loss": torch.tensor(inf),
        "history": {"val": torch.tensor([nan, 0.5])},
        "callbacks": {"ModelCheckpoint{'monitor': 'a.b'}": {"kth_value": torch.tensor(inf)}},
    }
    assert causes(trained) == []


@pytest.mark.parametrize(
    "contents",
    [
        {"attn.mask": torch.tensor([0, -inf, nan])},
        {"best_model": {"pos_embed": torch.tensor([nan])}},
        {"loss_head.weight": torch.tensor([nan])},
        {"logit_scale": torch.tensor(inf)},
        {"mask_token": torch.nn.Parameter(torch.tensor([-inf]))},
        [torch.tensor([1.0, nan])],
        torch.tensor([nan]),
    ],
)
def test_innocent_names_do_not_hide_a_fault(contents, causes):
    assert causes(contents) == ["nonfinite-weights"]


@pytest.mark.parametrize(
    ("scale", "clean_steps", "collapsed"),
    [
        *((scale, 0, True) for scale in (0.0, 0.5, nan, inf)),
        (2.0**-20, 3, True),
        (0.5, 900, False),
        (1.0, 0, False),
        (2.0**24, 0, False),
    ],
)
def test_collapse(trained, causes, scale, clean_steps, collapsed):
    trained["scaler"] |= {"scale": scale, "_growth_tracker": clean_steps}
    assert causes(trained) == (["scale-collapse"] if collapsed else [])


def test_other_libraries_scalers(causes):
    assert causes({"amp": {"loss_scaler0": {"loss_scale": 1e-9}}}) == ["scale-collapse"]
    assert causes({"scaler": {"scale": torch.tensor([1e-9])}}) == ["scale-collapse"]
    assert causes({"layer": {"scale": torch.tensor(1e-9)}}) == []


@needs_cpu_scaler
def test_real_scalers_as_state_and_as_objects(causes):
    collapsed = torch.amp.GradScaler("cpu", init_scale=1e-6)
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    for save in (lambda scaler: scaler, lambda scaler: scaler.state_dict()):
        assert causes({"s": save(torch.amp.GradScaler("cpu"))}) == []
        assert causes({"s": save(collapsed)}) == ["scale-collapse"]
        assert causes({"grad_scaler": save(disabled)}) == ["empty-scaler-state"]


def test_a_disabled_scaler_suits_bf16(trained, causes):
    assert causes(trained | {"scaler": {}, "config": {"dtype": torch.bfloat16}}) == []


def test_a_missing_scaler_is_a_finding_only_if_fp16_gradients_will_overflow(trained, saved, causes):
    del trained["scaler"]
    small = inspect_checkpoint(saved(trained), precision="fp16")
    assert not small.findings and any("did not save its scaler" in note for note in small.notes)
    trained["optimizer"]["state"][0]["exp_avg_sq"][0, 0] = 4.0
    unknown = inspect_checkpoint(saved(trained))
    assert not unknown.findings and any("missing" in note for note in unknown.notes)
    assert causes(trained, precision="fp16") == ["scaler-state-lost"]
    assert causes(trained | {"args": argparse.Namespace(fp16=True)}) == ["scaler-state-lost"]
    assert causes(trained | {"args": argparse.Namespace(fp16=False, bf16=True)}) == []
    assert causes(trained["model"], precision="fp16") == []


@pytest.mark.parametrize(
    ("flags", "foreach", "resumes_fused", "bites"),
    [
        ((True, True), None, True, False),
        ((None, None), True, False, False),
        ((True, False), None, False, True),
        ((True, True), True, False, True),
        ((None, None), None, True, True),
    ],
)
def test_fused_flags(trained, causes, flags, foreach, resumes_fused, bites):
    for group, fused in zip(trained["optimizer"]["param_groups"], flags, strict=True):
        group.update(fused=fused, foreach=foreach)
    assert causes(trained, fused=resumes_fused) == (["fused-flag-mismatch"] if bites else [])


def test_lightning(trained, saved):
    contents = {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": trained["model"],
        "optimizer_states": [trained["optimizer"]],
        "MixedPrecision": trained["scaler"] | {"scale": 1e-8},
    }
    inspection = inspect_checkpoint(saved(contents, "last.ckpt"))
    assert (inspection.layout, inspection.optimizers) == ("Lightning", 1)
    assert [each.where for each in inspection.findings] == [["MixedPrecision: scale 1e-08"]]


def test_a_hugging_face_folder_is_judged_as_a_whole(trained, saved, saved_safely, tmp_path):
    def found():
        return [(each.cause, each.where[0]) for each in inspect_checkpoint(tmp_path).findings]

    saved_safely(trained["model"])
    trained["optimizer"]["state"][0]["exp_avg_sq"][0, 0] = 4.0
    saved(trained["optimizer"], "optimizer.pt")
    saved(argparse.Namespace(fp16=True), "training_args.bin")
    assert found() == [("scaler-state-lost", "training_args.bin/fp16 is True")]
    saved({}, "scaler.pt")
    assert found() == [("empty-scaler-state", "scaler.pt: no scale")]
    saved(trained["scaler"], "scaler.pt")
    assert found() == []
    saved_safely({"w": torch.tensor([1, nan], dtype=torch.bfloat16)})
    assert found() == [("nonfinite-weights", "model.safetensors/w: 1 NaN of 2")]


def test_the_command(trained, saved, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(build_app(), ["inspect", *map(str, arguments)])

    assert run(saved(trained)).exit_code == 0
    (tmp_path / "cut.pt").write_bytes(b"PK\3\4")
    assert run(tmp_path).exit_code == 2
    trained["model"]["[red]\x1b[2J"] = torch.tensor(nan)
    trained["scaler"]["scale"] = nan
    text = run(saved(trained))
    assert text.exit_code == 1
    assert "model/[red]\\x1b[2J: 1 NaN of 1" in text.output
    data = json.loads(run("--json", saved(trained)).output, parse_constant=pytest.fail)
    assert [each["case"] for each in data["findings"]] == ["nonfinite-weights", "scale-collapse"]


def test_16_bit_weights_are_judged_only_under_an_optimizer_that_is_known(saved, causes):
    model = torch.nn.LayerNorm(8).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    contents = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    (finding,) = inspect_checkpoint(saved(contents)).findings
    assert finding.where == ["model/weight: updates of at most 0.0001"]
    assert causes(contents["model"]) == []

    for state in contents["optimizer"]["state"].values():
        state["compensation"] = torch.zeros(8, dtype=torch.bfloat16)
    compensated = inspect_checkpoint(saved(contents))
    assert not compensated.findings and "The weights are 16-bit" in " ".join(compensated.notes)
