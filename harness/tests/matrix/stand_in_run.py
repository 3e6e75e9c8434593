"""Goes into the tests' tiny torch wheels, where it answers for `python -m ampsuite run`.

STAND_IN maps a version, or a Slurm partition, to what its run does. Each run adds a line to
STAND_IN_LOG.
"""

import json
import os
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path


def option(name):
    words = sys.orig_argv
    return words[words.index(name) + 1] if name in words else None


def answer():
    if sys.orig_argv[1:4] != ["-m", "ampsuite", "run"]:
        return
    from ampsuite.errors import REFUSAL_FILE

    plans = json.loads(os.environ.get("STAND_IN", "{}"))
    plan = plans.get(version("torch")) or plans.get(os.environ.get("SLURM_JOB_PARTITION"), {})
    log = Path(os.environ["STAND_IN_LOG"])
    if plan == "hang-once" and os.environ["SLURM_JOB_PARTITION"] in log.read_text():
        plan = {}
    if plan in ("killed", "hang", "hang-once", "interrupt-late"):
        record({}, partial=True)
    note_in(log)
    if plan == "refuse":
        Path(os.environ[REFUSAL_FILE]).write_text("nothing is called ranker\n")
        os._exit(2)
    if plan in ("crash", "killed"):
        os.kill(os.getpid(), signal.SIGABRT if plan == "crash" else signal.SIGKILL)
    if plan in ("interrupt", "interrupt-late"):
        os.kill(os.getppid(), signal.SIGTERM)
    while isinstance(plan, str) and not Path(f"{log}.go-on").exists():
        time.sleep(0.1)
    record(plan if isinstance(plan, dict) else {})
    os._exit(int(os.environ.get("STAND_IN_STATUS", 0)))


def note_in(log):
    names = ("SLURM_JOB_ID", "SLURM_JOB_PARTITION", "CUDA_VISIBLE_DEVICES")
    seen = {name: os.environ.get(name) for name in names}
    with log.open("a") as file:
        run = {"torch": version("torch"), "words": sys.orig_argv[1:], "pid": os.getpid()}
        print(json.dumps(run | seen), file=file)


def record(plan, partial=False):
    """A result's plan is its verdict, its message and, if it has one, its symptom."""
    from ampsuite.records import Environment, Gpu, Record, Result, now, write_record

    results = [
        Result(
            name, "fused-adam", verdict, verdict != "regressed", "cpu", text, symptom="".join(why)
        )
        for name, (verdict, text, *why) in (plan or {"fused-adam[a]": ("absent", "")}).items()
    ]
    out = Path(sys.orig_argv[-1].partition("=")[2])
    for earlier in out.glob("runs/*.json"):
        earlier.unlink()
    for device in (option("--gpu") or "cpu").split(","):
        if device == os.environ.get("STAND_IN_FORGETS"):
            continue
        gpu = None if device == "cpu" else Gpu(device, emulated=True, kernels=device != "k80")
        environment = Environment(version("torch"), device, gpu=gpu, channel=option("--channel"))
        write_record(Record(environment, results, started=now(), partial=partial), out)
