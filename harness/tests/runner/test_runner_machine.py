"""Decisions about GPUs, with fakes."""

import json
import os
import warnings
from unittest.mock import Mock

import pytest

from ampsuite.common.gpus import PROFILES, cpu_precisions, holds_kernels, native_precisions
from ampsuite.errors import UserError
from ampsuite.runner import gpu_probe, machine, plugin
from ampsuite.runner.entry import run_cases
from ampsuite.runner.machine import FoundGpu, GpuSurvey, Placement
from ampsuite.runner.workers import Workers


def gpus(count, free_mb):
    return [FoundGpu(f"GPU-{index}", "A100", free_mb) for index in range(count)]


@pytest.mark.parametrize(
    ("found", "cores", "host_mb", "workers"),
    [
        ([], 2, 24_000, 2),
        ([], 64, 256_000, 8),
        ([], 16, 5_000, 2),
        ([], 4, 100, 1),
        (gpus(1, 80_000), 64, 256_000, 4),
        (gpus(1, 5_000), 64, 256_000, 2),
        (gpus(2, 1_000), 64, 256_000, 2),
        (gpus(16, 80_000), 64, 256_000, 16),
        (gpus(8, 80_000), 4, 256_000, 4),
    ],
)
def test_workers_fit_the_cores_the_gpus_and_the_memory(found, cores, host_mb, workers):
    assert Placement("cuda" if found else "cpu", found).workers(cores, host_mb) == workers


def test_each_worker_is_pinned_to_one_gpu_in_turn():
    placement = Placement("cuda", gpus(2, 80_000))
    pinned = [placement.variables(worker)["CUDA_VISIBLE_DEVICES"] for worker in range(4)]
    assert pinned == ["GPU-0", "GPU-1", "GPU-0", "GPU-1"]
    assert placement.variables(3)[machine.ALL_GPUS] == "GPU-0,GPU-1"


@pytest.fixture
def host(monkeypatch):
    def host(survey, **answers):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(machine, "_has_driver", lambda: True)
        monkeypatch.setattr(machine, "survey_gpus", lambda: survey)
        monkeypatch.setattr(machine, "ask_the_driver", lambda query: answers.get(query, []))

    return host


def test_cuda_is_used_where_there_is_a_gpu_and_types_are_kept_apart(host):
    found = [FoundGpu("0", "T4", 1), FoundGpu("1", "L4", 1), FoundGpu("2", "T4", 1)]
    host(GpuSurvey(True, found), compute_mode=["Default"] * 3)
    assert machine.place("auto") == Placement("cuda", found[::2], [[found[1]]])
    assert machine.place("cpu") == Placement("cpu")


BUSY = FoundGpu("1", "A100", 1, "CUDA-capable device(s) is/are busy or unavailable")


@pytest.mark.parametrize(
    ("survey", "reason"),
    [
        (GpuSurvey(True, [], "The NVIDIA driver on your system is too old"), "too old"),
        (GpuSurvey(True, [], "CUDA unknown error"), "unknown error"),
        (GpuSurvey(True, [BUSY]), "busy"),
        (GpuSurvey(True, [FoundGpu("0", "T4", 1), BUSY]), "busy"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_way_out(host, survey, reason):
    host(survey, name=["A100"])
    with pytest.raises(UserError, match=f"A100.*{reason}.*--device cpu"):
        machine.place("auto")


@pytest.mark.parametrize(
    ("complaint", "recorded"),
    [("The NVIDIA driver on your system is too old", ["L4", "T4"]), ("CUDA unknown error", [])],
)
def test_only_an_old_driver_is_recorded_as_unsupported(
    host, project, monkeypatch, complaint, recorded
):
    host(GpuSurvey(True, [], complaint), name=["T4", "L4", "T4"], driver_version=["535.54"] * 3)
    monkeypatch.chdir(project.folder)
    assert run_cases(["--device=cuda", "--runner=old", "--out=reports"]) == 2
    records = project.records()
    assert sorted(record["environment"]["gpu"]["name"] for record in records) == recorded
    for record in records:
        (result,) = record["results"]
        assert (result["id"], result["cause"]) == ("environment", "gpu-unsupported")
        assert (record["environment"]["runner"], "535.54" in result["message"]) == ("old", True)


def test_a_busy_gpu_among_its_like_is_left_out_by_name(host):
    host(GpuSurvey(True, [*gpus(1, 1), BUSY]))
    placement = machine.place("auto")
    assert (placement.gpus, "GPU 1 was left out" in placement.remarks[0]) == (gpus(1, 1), True)


def test_the_cpu_is_used_with_a_reason(host, monkeypatch):
    host(GpuSurvey(False, [], "torch is a build without CUDA"), name=["A100"])
    assert machine.place("auto").remarks == ["on the CPU, since torch is a build without CUDA"]
    host(GpuSurvey(True, [], "it sees no GPU"), name=["A100"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    placement = machine.place("auto")
    assert (placement.device, "hides the GPUs" in placement.remarks[0]) == ("cpu", True)


@pytest.fixture
def amd_host(monkeypatch, tmp_path):
    def amd_host(gpus):
        answer = {"cuda_build": True, "gpus": gpus, "complaint": "No HIP GPUs", "rocm": True}
        probe = Mock(status=0, output=json.dumps(answer))
        monkeypatch.setattr(os, "environ", {"PATH": ""})
        monkeypatch.setattr(machine, "_AMD_DRIVER", tmp_path)
        monkeypatch.setattr(machine, "run_child", lambda *_, **__: probe)

    return amd_host


def test_a_rocm_build_uses_the_amd_gpus_that_it_was_given(amd_host):
    amd_host([["MI300X", 190_000, ""]] * 2)
    os.environ["HIP_VISIBLE_DEVICES"] = "2,5"
    placement = machine.place("auto")
    assert (placement.device, placement.variables(1)["CUDA_VISIBLE_DEVICES"]) == ("cuda", "5")
    assert "HIP_VISIBLE_DEVICES" not in os.environ


def test_an_amd_gpu_that_rocm_cannot_open_is_refused_unless_it_was_hidden(amd_host):
    amd_host([])
    with pytest.raises(UserError, match=r"AMD GPU.*No HIP GPUs"):
        machine.place("auto")
    os.environ["HIP_VISIBLE_DEVICES"] = "-1"
    assert machine.place("auto").device == "cpu"


def test_a_mac_is_told_that_mps_was_not_tested(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert "MPS was not tested" in machine.place("auto").remarks[0]


def test_the_probe_gives_torchs_own_reason(monkeypatch):
    def too_old():
        warnings.warn("CUDA initialization: The NVIDIA driver is too old", stacklevel=1)

    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", too_old)
    monkeypatch.setattr("torch.cuda.init", Mock(side_effect=RuntimeError("failed")))
    assert "too old" in gpu_probe.survey()["complaint"]


def test_a_gpu_in_exclusive_mode_never_gets_two_workers(host, tmp_path):
    host(GpuSurvey(True, gpus(2, 80_000)), compute_mode=["Exclusive_Process"] * 2)
    placement = machine.place("auto")
    assert placement.workers(64, 256_000) == 2

    workers = Workers(placement, tmp_path)
    first, second, third = (Mock(workerinput={"workerid": f"gw{n}"}) for n in range(3))
    for node in (first, second):
        workers.pytest_configure_node(node)
    workers.pytest_xdist_node_collection_finished(second)
    workers.pytest_testnodedown(second, "crashed")
    workers.pytest_configure_node(third)
    assert third.workerinput["ampsuite"]["variables"]["CUDA_VISIBLE_DEVICES"] == "GPU-1"


@pytest.mark.parametrize(("given", "started"), [(None, 1), (0, 1), (8, 2)])
def test_nor_can_the_command_line_crowd_it(host, given, started):
    host(GpuSurvey(True, gpus(2, 80_000)), compute_mode=["Exclusive_Process"] * 2)
    config = pytest.Config.fromdictargs({}, ["--noconftest", "-p", plugin.__name__])
    config.option.numprocesses = given
    next(plugin.pytest_cmdline_main(config))
    assert config.option.numprocesses == started


def test_a_processor_that_only_converts_fp16_does_not_have_it():
    assert cpu_precisions(["avx2", "f16c"]) == ["fp32"]
    assert cpu_precisions(["avx512_fp16", "amx_bf16"]) == ["fp32", "fp16", "bf16"]


@pytest.mark.parametrize(
    ("flags", "profile", "runs"),
    [
        ("sm_37 sm_50", "k80", True),
        ("sm_50 sm_90", "k80", False),
        ("sm_86", "l4", True),
        ("sm_86", "a100", False),
        ("sm_75", "v100", False),
        ("sm_90", "b200", False),
        ("compute_90", "b200", True),
        ("compute_90a", "b200", False),
        ("sm_90a", "h100", True),
        ("sm_100 compute_120", "b200", True),
        ("compute_120 gfx90a", "h100", False),
    ],
)
def test_which_binaries_a_gpu_runs(flags, profile, runs):
    assert holds_kernels(flags.split(), PROFILES[profile].capability) == runs


def test_native_precisions():
    native = {name: native_precisions(gpu.capability) for name, gpu in PROFILES.items()}
    assert [name for name in native if "fp16" not in native[name]] == ["k80"]
    assert [name for name in native if "bf16" in native[name]] == ["a100", "l4", "h100", "b200"]
