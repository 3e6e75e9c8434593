"""The script that qualifies a runner."""

import os
import re
import subprocess
import sys

from ampsuite.common.paths import cases_root


def qualify(out, *arguments):
    script = cases_root().parent / "scripts" / "qualify.py"
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "PYTHONPATH"))}
    command = [sys.executable, script, "--device=cpu", "--brief", f"--out={out}", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_what_the_sweep_lacks_is_told_before_anything_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = qualify(tmp_path)
    assert (done.returncode, done.stdout, "needs g++" in done.stderr) == (2, "", True)


def test_it_goes_on_after_a_failure_and_a_later_visit_adds_to_the_summary(tmp_path):
    assert qualify(tmp_path, "cases", "throughput", "--seconds=0.01").returncode == 1
    done = qualify(tmp_path, "cases")
    assert done.returncode == 0, done.stdout + done.stderr

    (summary,) = tmp_path.glob("qualified/*.md")
    outcomes = dict(re.findall(r"^## ([\w-]+): ([\w ]+)", summary.read_text(), re.M))
    assert [outcomes[part].strip() for part in ("cases", "throughput", "doctor-1")] == [
        "passed",
        "FAILED",
        "not run",
    ]
    (record,) = tmp_path.glob("runs/*.json")
    assert record.name in summary.read_text()
