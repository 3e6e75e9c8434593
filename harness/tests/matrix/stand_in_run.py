"""Goes into the tests' tiny torch wheels, where it answers for `python -m ampsuite run`.

STAND_IN maps a version, or a Slurm partition, to what its run does. Each run adds a line to
STAND_IN_LOG. STAND_IN_TIMES maps a version to the seconds that each of its workloads takes, and
makes it answer for a matrix's paired timing too.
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
    if sys.orig_argv[1:3] == ["-m", "ampsuite.matrix.ab.compare"]:
        time_a_pair(json.loads(sys.orig_argv[3]))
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


def step_seconds(torch):
    return json.loads(os.environ.get("STAND_IN_TIMES", "{}")).get(torch, {})


def time_a_pair(request):
    from ampsuite.results.records.schema import Comparison, Environment, Ratio, Record, now
    from ampsuite.results.records.write import write_record

    (installed,) = Path(request["python"]).parents[1].glob("lib/*/site-packages/torch-*")
    base, new = installed.stem.removeprefix("torch-"), version("torch")
    on_disk = len(list(Path(os.environ["AMPSUITE_HOME"]).glob("scratch/*/torch-*")))
    note_in(Path(os.environ["STAND_IN_LOG"]), against=base, on_disk=on_disk)
    if os.environ.get("STAND_IN_PAIR_CRASHES") == new:
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("STAND_IN_PAIR_INTERRUPTS") == new:
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)
    ratios = []
    for name in request["workloads"]:
        ratio = step_seconds(new)[name] / step_seconds(base)[name]
        verdict = "same" if ratio == 1 else "slower" if ratio > 1 else "faster"
        ratios.append(Ratio(name, verdict, ratio, 0.99 * ratio, 1.01 * ratio))
    comparison = Comparison(Environment(base, "cpu"), ratios, 0.95, 0.1)
    made = Record(Environment(new, "cpu"), [], started=now(), comparison=comparison)
    write_record(made, Path(request["out"]))
    os._exit(0)


def note_in(log, **more):
    names = ("SLURM_JOB_ID", "SLURM_JOB_PARTITION", "CUDA_VISIBLE_DEVICES")
    seen = {name: os.environ.get(name) for name in names}
    with log.open("a") as file:
        run = {"torch": version("torch"), "words": sys.orig_argv[1:], "pid": os.getpid()}
        print(json.dumps(run | seen | more), file=file)


def record(plan, partial=False):
    """A result's plan is its verdict, its message and, if it has one, its symptom."""
    from ampsuite.results.records.schema import Environment, Gpu, Record, Result, Throughput, now
    from ampsuite.results.records.write import write_record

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
        times = {} if gpu or "--no-throughput" in sys.orig_argv else step_seconds(version("torch"))
        figures = [Throughput(*name.split(), 1 / seconds) for name, seconds in times.items()]
        write_record(Record(environment, results, figures, started=now(), partial=partial), out)
