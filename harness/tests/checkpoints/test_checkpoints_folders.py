"""A folder is read whole, or what was not read is named."""

import itertools
from math import nan

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ampsuite.diagnose.checkpoints import folders
from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint
from ampsuite.errors import UserError

WEIGHTS = {"w": torch.ones(2)}


def unread(folder):
    return "\n".join(inspect_checkpoint(folder).unreadable)


def found(folder):
    return [(each.cause, *each.where) for each in inspect_checkpoint(folder).findings]


def test_a_trainers_folder_without_its_weights_or_optimizer(saved, trained, tmp_path):
    with pytest.raises(UserError, match="nothing was checked"):
        inspect_checkpoint(saved({"cpu": torch.get_rng_state()}, "rng_state.pth"))
    assert "no model weights" in unread(tmp_path)
    optimizer = saved(trained["optimizer"], "optimizer.pt")
    saved({"last_epoch": 3}, "scheduler.pt")
    assert "no model weights" in unread(tmp_path)
    saved(trained["model"], "pytorch_model.bin")
    assert not unread(tmp_path)
    optimizer.unlink()
    assert "no optimizer" in unread(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "numbers", "told"),
    [
        ("model-{:05}-of-00004.bin", [1, 2, 3, 4], [1, 2, 3, 4]),
        ("unet/model-{:05}-of-00003.bin", [0, 1, 2], [1, 2]),
        ("model_world_size_3_rank_{}.pt", [0, 1, 2], [0, 1, 2]),
        ("pytorch_model_fsdp_rank{}.bin", range(12), [0, 10]),
        ("mp_rank_{:02}/model.pt", [0, 1, 2], [0, 1]),
        ("lora_rank{}.pt", [4, 8], []),
    ],
)
def test_a_missing_part_is_named_without_an_index(saved, tmp_path, pattern, numbers, told):
    files = {number: saved(WEIGHTS, pattern.format(number)) for number in numbers}
    assert not unread(tmp_path)
    for number in told:
        files[number].unlink()
        assert unread(tmp_path) == f"{files[number]}: No such file or directory"
        saved(WEIGHTS, pattern.format(number))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_in_a_subfolder(saved, trained, tmp_path):
    saved({"cpu": torch.get_rng_state()}, "rng_state_0.pth")
    shards = tmp_path / "pytorch_model_fsdp_0"
    trained["model"]["0.weight"][0, 0] = nan
    trained["optimizer"]["state"][0]["exp_avg"][0, 0] = nan
    trained["scaler"]["scale"] = 1e-9
    dcp.save(trained, storage_writer=dcp.FileSystemWriter(shards, thread_count=3))
    assert found(tmp_path) == [
        ("nonfinite-weights", f"{shards.name}/model/0.weight: 1 NaN of 32"),
        ("nonfinite-weights", f"{shards.name}/optimizer/state/0/exp_avg: 1 NaN of 32"),
        ("scale-collapse", f"{shards.name}/scaler: scale 1e-09"),
    ]
    assert not unread(tmp_path)

    first, second, third = sorted(shards.glob("*.distcp"))
    with pytest.raises(UserError, match="name its folder"):
        inspect_checkpoint(first)
    second.write_bytes(second.read_bytes()[:-1])
    third.unlink()
    assert {*unread(tmp_path).splitlines()} == {f"{second}: truncated", f"{third}: No such file"}
    (shards / ".metadata").unlink()
    assert ".metadata: No such file" in unread(tmp_path)


def test_deepspeeds_ranks(saved, trained, tmp_path):
    (tmp_path / "latest").write_text("global_step5")
    model = {"module": WEIGHTS, "optimizer": None, "dp_world_size": 2, "mp_world_size": 1}
    files = [saved(model, "global_step5/mp_rank_00_model_states.pt")]
    for rank, value in enumerate([1.0, nan]):
        state = {
            "loss_scaler": {"cur_scale": 512.0},
            "base_optimizer_state": trained["optimizer"],
            "single_partition_of_fp32_groups": [torch.tensor([value])],
        }
        name = f"global_step5/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        files.append(saved({"optimizer_state_dict": state}, name))
    ((cause, where),) = found(tmp_path)
    assert cause == "nonfinite-weights" and where.startswith(name)
    assert (inspect_checkpoint(tmp_path).scales, unread(tmp_path)) == ([512.0], "")
    for count in (1, 2):
        for missing in itertools.combinations(files, count):
            hidden = [file.rename(file.with_suffix(".away")) for file in missing]
            assert unread(tmp_path), missing
            for file in hidden:
                file.rename(file.with_suffix(".pt"))
    (tmp_path / "latest").write_text("global_step9")
    assert "global_step9: missing" in unread(tmp_path)


def test_other_checkpoints_are_named_and_links_are_followed_once(saved, tmp_path, monkeypatch):
    saved(WEIGHTS, "run/checkpoint-500/model.pt")
    with pytest.raises(UserError, match=r"no checkpoint files; .*checkpoint-500"):
        inspect_checkpoint(tmp_path / "run")
    saved({"w": torch.tensor(nan)}, "elsewhere/model.pt")
    (tmp_path / "run/ema").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "run/loop").symlink_to(tmp_path / "run")
    assert found(tmp_path / "run") == [("nonfinite-weights", "ema/model.pt/w: 1 NaN of 1")]
    assert "checkpoint-500: another checkpoint" in unread(tmp_path / "run")
    monkeypatch.setattr(folders, "MAX_ENTRIES", 2)
    with pytest.raises(UserError, match="over 2 files"):
        inspect_checkpoint(tmp_path / "run")
