"""tox.ini, the workflows and the package's metadata agree with the code."""

import configparser
import re
import subprocess
import sys
from pathlib import Path

import yaml

from ampsuite.common.releases import CHANNELS, RELEASES
from ampsuite.matrix.envs.requirements import HARNESS, requirement_sets
from ampsuite.results.records.schema import MODES

ROOT = Path(__file__).parents[3]


def workflows():
    return [file.read_text() for file in (ROOT / ".github/workflows").glob("*.yml")]


def test_tox_lists_the_release_table():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    expected = ["lint", "type", "test", "lowest", *(row.torch for row in RELEASES), *CHANNELS]
    assert re.split(r"[,\s]+", tox["tox"]["env_list"].strip()) == expected
    assert "CI" in tox["testenv"]["pass_env"].split()  # without it, a missing browser is a skip


def test_environments_get_the_packages_own_bounds():
    project = (ROOT / "pyproject.toml").read_text()
    assert [text for text in HARNESS if f'"{text}"' not in project] == []


def test_outside_the_table_a_library_is_bounded_and_then_left_out():
    assert {"torchaudio==2.11.0", "torchvision==0.27.*"} < set(requirement_sets("2.12.0")[0])
    assert f"torchvision>={RELEASES[-1].torchvision}.dev0" in requirement_sets("9.0.0")[0]
    smallest = requirement_sets("2.1.0")[-1]
    assert [text for text in smallest if "torch" in text] == ["torch==2.1.0"]
    assert "numpy<2" in smallest
    assert len(requirement_sets("2.1.2")) == 1


def test_pull_requests_reach_only_hosted_runners():
    open_to_all = [yaml.safe_load(text) for text in workflows() if "pull_request" in text]
    runners = {job["runs-on"] for workflow in open_to_all for job in workflow["jobs"].values()}
    assert runners == {"ubuntu-latest"}


def test_only_a_job_that_runs_no_code_may_write():
    for workflow in map(yaml.safe_load, workflows()):
        assert workflow["permissions"] == {"contents": "read"}
        for job in workflow["jobs"].values():
            assert "permissions" not in job or [*job["steps"][0]] == ["id", "uses", "with"]
            assert "permissions" not in job or len(job["steps"]) == 1
            assert not any("${{" in step.get("run", "") for step in job["steps"])


def test_the_nightly_sweeps_every_mode_and_takes_what_the_manual_passes():
    nightly = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())
    assert f"'{','.join(MODES)}'" in nightly["env"]["SWEEP"]
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/nightly.md").read_text(), re.DOTALL)[1]
    caller, inputs = yaml.safe_load(example), nightly[True]["workflow_call"]["inputs"]  # "on"
    (job,) = caller["jobs"].values()
    assert {name for name in inputs if inputs[name].get("required")} <= job["with"].keys()
    assert job["with"].keys() <= inputs.keys()
    assert caller["permissions"].items() >= nightly["jobs"]["deploy"]["permissions"].items()
    assert len(example.splitlines()) <= 10


def test_the_controller_imports_no_torch():
    modules = "ampsuite.matrix.run, ampsuite.matrix.nightly, ampsuite.matrix.bisect.render"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "harness", check=True)
