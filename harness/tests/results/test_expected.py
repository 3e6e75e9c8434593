"""No Yes without an answer, and no No without a reason."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ampsuite.common.gpus import PROFILES, holds_kernels
from ampsuite.common.paths import cases_root, child_environment
from ampsuite.common.releases import RELEASES, last_with_kernels
from ampsuite.results.gate.accepted import read_accepted
from ampsuite.results.gate.decision import exit_status
from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import CaseText, Environment, Gpu, environment_error

GATE = "2.4.1 2.5.1 --fail-on blocking"
WORKS = {"a": "absent", "b": "absent", "c": "absent"}
TEXTS = {"ours": CaseText(family="mine", folder="mine")}
SKIPPED = {"verdict": "unsupported", "message": "needs a GPU"}


@pytest.fixture
def both(record, save):
    def write(old, new=None, **fields):
        runs = record(WORKS | old, **fields), record(WORKS | (new or old), "2.5.1", **fields)
        save("reports", *runs)
        return runs[1]

    return write


@pytest.mark.parametrize(
    "ours",
    [
        {"ours": "error"},
        {"ours": SKIPPED},
        {"ours[fp16]": SKIPPED, "ours[bf16]": SKIPPED},
        {"ours[fp16]": {"verdict": "regressed", "symptom": "the reference run does not learn"}},
    ],
)
def test_a_teams_case_needs_a_result_or_an_accepted_reason(compare, both, ours):
    both(ours, cases=TEXTS)
    status, output, _ = compare("2.4.1 2.5.1 --fail-on regressed")
    assert (status, output[:9], all(name in output for name in ours)) == (1, "No answer", True)
    assert '<error message="Not checked' in compare(f"{GATE} --format junit")[1]
    assert compare(f"{GATE} --write-accepted ok.json")[0] == 0


def test_a_run_passes_a_skipped_case_with_an_accepted_reason(compare, both):
    run = both({"ours[fp16]": SKIPPED}, cases=TEXTS)
    compare(f"{GATE} --write-accepted ok.json")
    assert (exit_status([run]), exit_status([run], read_accepted(Path("ok.json")))) == (1, 0)


def test_a_teams_skipped_result_is_named_and_a_built_in_one_is_not(compare, both):
    both({"ours[fp16]": "absent", "ours[bf16]": SKIPPED, "fused-adam[x]": SKIPPED}, cases=TEXTS)
    status, output, _ = compare(GATE)
    assert (status, "ours[bf16]" in output, "fused-adam" in output) == (0, True, False)
    assert output.startswith("Yes, in the part")


def test_a_case_of_the_project_that_neither_side_ran_gives_no_answer(compare, both):
    Path("pyproject.toml").write_text('[tool.ampsuite]\ncases = ["mine"]')
    Path("mine").mkdir()
    Path("mine/helper.py").write_text("SIZE = 8")
    both({})
    assert compare(GATE)[0] == 0
    Path("mine/our_model.py").write_text("CASE = model_case()")
    status, output, _ = compare(GATE)
    assert (status, "our-model" in output) == (1, True)
    both({"our-model[fp16]": "absent"})
    assert compare(GATE)[0] == 0


def test_a_linked_folder_is_read_and_a_dangling_link_is_an_error(compare, both, record, save):
    both({})
    save("elsewhere", record(WORKS | {"a": "regressed"}, "2.5.1"))
    Path("reports/runs/more").symlink_to(Path("elsewhere").absolute())
    Path("elsewhere/circle").symlink_to(Path("reports/runs").absolute())
    assert compare(GATE)[0] == 1
    Path("elsewhere").rename("gone")
    status, _, errors = compare(GATE)
    assert (status, "more: this link leads nowhere" in errors) == (2, True)
    Path("reports/runs/more").rename("reports/recorded")
    assert compare(GATE)[0] == 2


def test_any_text_prints_in_an_ascii_locale(both):
    both({}, {"a": {"verdict": "regressed", "message": "größer → 大"}})
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    words = [*GATE.split(), "--write-accepted", "ok.json", "--reason", "geprüft".encode()]
    command = [sys.executable, "-m", "ampsuite", "compare", *words]
    done = subprocess.run(command, env=child_environment(**ascii_only), capture_output=True)
    assert (done.returncode, rb"gepr\xfcft" in done.stdout) == (0, True), os.fsdecode(done.stderr)
    assert read_accepted(Path("ok.json"))[0].reason == "geprüft"


@pytest.mark.parametrize("form", ["text", "markdown", "json", "junit"])
def test_a_credential_in_an_older_record_is_not_printed(compare, both, form):
    both({}, {"a": {"verdict": "regressed", "message": "TOKEN-HERE"}})
    token = "hf_" + "aB3d" * 8
    for file in Path("reports/runs").iterdir():
        file.write_text(file.read_text().replace("TOKEN-HERE", f"401 for {token}"))
    output = compare(f"{GATE} --format {form}")[1]
    assert ("401 for" in output, token in output) == (True, False)


def emulated(run, profile, kernels=None):
    gpu = Gpu(profile.upper(), emulated=True, kernels=kernels)
    return replace(run, environment=replace(run.environment, device=profile, gpu=gpu))


def test_a_result_about_one_gpu_is_not_missing_on_another(compare, record, save):
    old, new = record(WORKS | {"on-v100": "absent"}), record(WORKS, "2.5.1")
    save("reports", emulated(old, "v100"), emulated(new, "a100"), emulated(new, "v100"))
    assert compare("2.4.1@v100 2.5.1@a100 --fail-on blocking")[0] == 0
    assert compare("2.4.1@v100 2.5.1@v100 --fail-on blocking")[0] == 1


@pytest.mark.parametrize("torch", ["2.4.1", "2.5.1"])
@pytest.mark.parametrize(
    ("folder", "profile", "status"),
    [("reports", "cuda-rules", 0), ("reports/recorded", "v100", 0), ("reports", "v100", 1)],
)
def test_hardware_on_one_side_blocks_only_if_it_was_asked_for(
    compare, record, save, torch, folder, profile, status
):
    save(folder, record(WORKS), record(WORKS, "2.5.1"), emulated(record(WORKS, torch), profile))
    found, output, _ = compare(GATE)
    assert (found, profile in output) == (status, True)


@pytest.mark.parametrize(("cases", "status"), [({}, 0), (TEXTS, 1)])
def test_a_known_failure_that_can_no_longer_run_blocks_only_if_it_is_the_teams(
    compare, both, cases, status
):
    both({"ours[x]": "reproduced"}, {"ours[x]": SKIPPED}, cases=cases)
    assert compare(GATE)[0] == status


def test_a_newly_supported_result_that_fails_is_listed(compare, both):
    both({"fails": SKIPPED, "works": SKIPPED}, {"fails": "reproduced", "works": "absent"})
    status, output, _ = compare(GATE)
    assert (status, "fails: unsupported -> reproduced" in output) == (0, True)


def test_a_profile_without_kernels_is_an_answer(compare, record, save):
    dropped = dict.fromkeys("ab", SKIPPED | {"cause": "gpu-unsupported"})
    old, new = record(dict.fromkeys("ab", "reproduced")), record(dropped, "2.5.1")
    save("reports", emulated(old, "v100", True), emulated(new, "v100", False))
    assert compare(GATE)[1].startswith("No: 1 change")
    assert "Newly supported (1)" in compare("2.5.1 2.4.1")[1]
    assert compare("2.5.1 2.5.1")[0] == 0


@pytest.fixture
def refused(record):
    """The record of a release that cannot use the GPU."""

    def build(torch, gpu):
        run = environment_error(Environment(torch, "cuda", gpu=gpu), "why", "gpu-unsupported")
        return replace(run, started=record({}).started)

    return build


@pytest.mark.parametrize(
    ("gpu", "advice"),
    [
        (Gpu("V100", "7.0", kernels=False), "has kernels for it is 2.10.0"),
        (Gpu("V100", driver="535"), "The old side could use it"),
    ],
)
def test_a_move_that_loses_the_gpu_is_refused(compare, record, save, refused, gpu, advice):
    save("reports", record(WORKS, gpu="V100"), refused("2.11.0", gpu), refused("2.12.1", gpu))
    status, output, _ = compare("2.4.1 2.11.0 --fail-on blocking")
    assert (status, output[:12], advice in output) == (1, "No: 1 change", True)
    assert compare("2.4.1 2.11.0 --write-accepted ok.json")[0] == 0
    assert compare("2.11.0 2.4.1")[0] == 0
    assert json.loads(compare("2.11.0 2.12.1 --json")[1])["answer"] == "unknown"


@pytest.mark.parametrize("worked", [False, True])
def test_a_release_that_cannot_use_the_gpu_is_red_only_where_it_once_could(
    night, record, refused, front_page, worked
):
    def tonight(number, run, options=""):
        done = night(number, {"cpu": [record(WORKS)], "gpu": [run]}, options)
        assert front_page()[0] == (done.exit_code == 0)
        return done

    if worked:
        tonight(1, record(WORKS, gpu="V100"))
    for number in (2, 3):
        done = tonight(number, refused("2.4.1", Gpu("V100")), "--write-accepted ok.json")
        assert (done.exit_code, "cannot use the GPU: why" in done.stdout) == (worked, True)
    assert tonight(4, refused("2.4.1", Gpu("V100")), "--accept ok.json").exit_code == 0


def test_the_last_release_with_kernels_is_what_the_records_show():
    runs = cases_root().parent / "reports/recorded/runs"
    flags = {
        row.torch: read_record(min(runs.glob(f"*-torch{row.torch}-k80-*"))).environment.arch_flags
        for row in RELEASES
    }
    for gpu in PROFILES.values():
        last = [torch for torch in flags if holds_kernels(flags[torch], gpu.capability)][-1]
        assert (last_with_kernels(gpu.capability) or RELEASES[-1].torch) == last
