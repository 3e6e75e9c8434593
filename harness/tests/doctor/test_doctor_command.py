"""`ampsuite doctor`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ampsuite.common.paths import child_environment
from ampsuite.diagnose.doctor.diagnosis import Diagnosis, Finding, render

DOCS = Path(__file__).parents[3] / "docs"

# bf16 with no scaler runs on every release.
TRAINS = """
import os, signal, sys, time
import torch
signal.signal(signal.SIGINT, signal.default_int_handler)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(clear=True):
    if clear:
        optimizer.zero_grad()
    with torch.autocast("cpu"):
        loss = model(torch.randn(4, 4)).float().square().mean()
    loss.backward()
    optimizer.step()
"""
# An optimizer imports the compiler, which doubles the cost of a fresh interpreter.
INFERS = """
import os, signal, sys, time
import torch
signal.signal(signal.SIGINT, signal.default_int_handler)
model = torch.nn.Linear(4, 1)
model(torch.ones(4))
"""


def test_the_documented_diagnosis_is_real(doctor):
    done = doctor((DOCS / "examples" / "train.py").read_text(), "train.py")
    assert done.status == 1
    assert done.stdout.startswith("final loss")
    assert done.stderr.strip() in (DOCS / "doctor.md").read_text()
    (finding,) = done.json["findings"]
    assert (finding["cause"], Path(finding["file"]).name) == ("clip-before-unscale", "train.py")
    assert finding["fix"] and finding["case"]


def test_on_any_torch_a_module_runs_as_python_would_run_it(doctor, tmp_path):
    source = f"""{INFERS}
print(__name__, sys.argv, sys.path[0], torch.__loader__.__dict__.keys())
torch.nn.Sequential(torch.nn.LayerNorm(3))(torch.ones(2))
"""
    done = doctor(source, "--python", sys.prefix, "-m", "train", "--json", "its own", "--help")
    plain = subprocess.run(
        [sys.executable, "-m", "train", "--json", "its own", "--help"],
        cwd=tmp_path,
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert (done.status, done.stdout) == (plain.returncode, plain.stdout)
    assert "Traceback" in plain.stderr and done.stderr.startswith(plain.stderr)
    assert (done.json["status"], done.json["notes"]) == ("unexplained-crash", [])
    assert done.json["seen"]["forward_passes"] == 2


def test_it_reports_after_an_interrupt(doctor):
    interrupt = "os.kill(os.getppid(), signal.SIGINT); time.sleep(60)"
    to_minus_inf = "(model.half()(torch.ones(4).half()).abs() + 2) * -60000"
    done = doctor(f"{INFERS}\n{to_minus_inf}\n{interrupt}", "train.py")
    assert (done.status, done.json["findings"][0]["cause"]) == (1, "forward-overflow")
    assert done.json["crash"].startswith("KeyboardInterrupt")


def test_on_any_torch_it_reports_after_a_kill(in_a_fork):
    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    diagnosis = in_a_fork(f"{TRAINS}\nfor _ in range(3): step(clear=False)\n{kill}")
    assert diagnosis.findings[0].cause == "grads-not-cleared"
    assert diagnosis.seen.steps_applied and diagnosis.crash.startswith("signal 9")


def test_ranks_under_torchrun_are_told_once_and_stop_at_max_steps(doctor):
    source = f"""{TRAINS}
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(os.environ["RANK"])
store = f"file://{{os.getcwd()}}/store"
torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
while True:
    step(clear=False)
"""
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    done = doctor(source, "--max-steps", "4", *launcher, "--nproc-per-node=2", "train.py")
    (finding,) = done.json["findings"]
    assert (finding["cause"], finding["ranks"]) == ("grads-not-cleared", [0, 1])
    assert (done.json["seen"]["steps_applied"], done.json["exit_status"]) == (4, 0)


def test_a_script_that_gives_up_on_a_nan_loss_is_told_why(in_a_fork):
    source = f"""{TRAINS}
for _ in range(3):
    step()
if not model(torch.full((4,), torch.nan)).sum().isfinite():
    sys.exit(3)
"""
    diagnosis = in_a_fork(source)
    assert (diagnosis.findings[0].cause, diagnosis.crash_explained) == ("nonfinite-input", True)


def test_without_a_finding_the_status_is_the_scripts_own(doctor):
    done = doctor("raise SystemExit(7)", "train.py")
    assert (done.status, done.json["findings"]) == (7, [])


def test_a_sitecustomize_of_the_users_still_runs(doctor, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    done = doctor("import sitecustomize; print(sitecustomize.MINE)", "train.py")
    assert (done.stdout, done.json["status"], done.status) == ("1\n", "no-training", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no such script"),
        (["."], "no __main__.py"),
        (["notes.ipynb"], "ampsuite.watch()"),
        (["--ignore", "clip-before-unscal", "train.py"], "did you mean clip-before-unscale"),
        (["--python", "nowhere", "train.py"], "no Python there"),
        (["--json", "train.py", "train.py"], "is a script"),
        (["--json", "train.py/out.json", "train.py"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(doctor, arguments, message):
    done = doctor("print('ran')", *arguments)
    assert (done.status, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_the_command_side_imports_no_torch():
    code = "import sys, ampsuite, ampsuite.diagnose.doctor.launch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=child_environment()).returncode == 0


def test_a_users_text_cannot_drive_the_terminal_and_survives_json():
    finding = Finding("underflow", "a\x1b[2J.py", 3, 1, "tiny", also_at=("b.py:2",), ranks=(1,))
    diagnosis = Diagnosis([finding], crash="ValueError: \x07")
    assert "\x1b" not in render(diagnosis) and "\x07" not in render(diagnosis)
    assert Diagnosis.from_json(json.loads(json.dumps(diagnosis.to_json()))) == diagnosis
