"""Scores the doctor on scripts that were written apart from the cases.

A GROUP is a file in doctor_corpus/. Each script runs in a fork of this process, under the same
in-process doctor as `ampsuite doctor`, so only torch 2.4 or later and NumPy need be installed.
The groups `frameworks` and `ranks` need --python: for the first, an environment with lightning,
accelerate and transformers. The group `deepspeed` needs that package.
Exit status: 1 on a miss, 2 on bad input.
"""

import argparse
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "harness"))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a process that starts CUDA cannot fork

import torch
from doctor_scripts import GROUPS, NEED_AN_ENVIRONMENT, SHARDED, Script, scripts

from ampsuite.compat.api import at_least, set_autocast_state
from ampsuite.diagnose.doctor import launch, session
from ampsuite.diagnose.doctor.diagnosis import Diagnosis, render
from ampsuite.diagnose.doctor.observe import op_log

_SECONDS_A_SCRIPT = 120


def run(script: Script, device: str, watched: bool = True) -> tuple[Diagnosis, str]:
    """The diagnosis, and everything that the script printed."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(script.source_for(device), encoding="utf-8")
        (folder / "reports").mkdir()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            os._exit(_run_here(folder, device, watched))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output = (folder / "output").read_text(encoding="utf-8").replace(name, "")
        diagnosis = launch.merge_reports(folder / "reports", failed=status != 0)
        if status and not diagnosis.crash:
            diagnosis.crash = f"wait status {status}"
        return diagnosis, output


def run_for_real(script: Script, python: str) -> Diagnosis:
    """In a fresh interpreter, as the command does it."""
    with tempfile.TemporaryDirectory() as name:
        path, answer = Path(name) / "train.py", Path(name) / "diagnosis.json"
        path.write_text(script.source, encoding="utf-8")
        command = [sys.executable, "-m", "ampsuite", "doctor", "--python", python]
        subprocess.run([*command, "--json", answer, path], cwd=name, capture_output=True)
        return Diagnosis.from_json(json.loads(answer.read_text(encoding="utf-8")))


def _run_here(folder: Path, device: str, watched: bool) -> int:
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    signal.alarm(_SECONDS_A_SCRIPT)
    sys.argv = [str(folder / "train.py")]
    if device == "cuda":
        torch.set_default_device(device)
        set_autocast_state(device, False, torch.bfloat16)  # the CPU's default dtype
    reporter = session.Reporter(folder / "reports", None) if watched else None
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        status = 1
        sys.excepthook = sys.excepthook if watched else traceback.print_exception
        sys.excepthook(type(error), error, error.__traceback__)
    if reporter:
        reporter.finish()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


def examine(script: Script, options: argparse.Namespace) -> list[str]:
    if options.python:
        diagnosis, output = run_for_real(script, options.python), ""
    else:
        diagnosis, output = run(script, options.device)
    problems = script.problems(diagnosis)
    if options.plain and (plain := run(script, options.device, watched=False)[1]) != output:
        problems.append(f"unwatched, it prints:\n{plain[-1500:]}\nwatched:\n{output[-1500:]}")
    if problems or options.verbose:
        wanted = f"{script.cause} at {sorted(script.lines)}" if script.cause else "no finding"
        print(f"--- {script.name}, wanted {wanted}: {'; '.join(problems) or 'right'}")
        print(render(diagnosis))
    return problems


def score(chosen: list[Script], options: argparse.Namespace) -> dict[str, Any]:
    results = {
        script: examine(script, options)
        for script in chosen
        if options.device == "cpu" or "!cpu-only" not in script.flags
    }
    broken = [problems for script, problems in results.items() if script.cause]
    return {
        "device": options.device,
        "torch": str(torch.__version__),
        "part": "{}/{}".format(*options.part),
        "large": options.large,
        "broken": len(broken),
        "right_cause": sum("wrong cause" not in problems for problems in broken),
        "right_line": sum(not {"wrong cause", "wrong line"} & set(each) for each in broken),
        "healthy": len(results) - len(broken),
        "false_alarms": sum("false alarm" in problems for problems in results.values()),
        "misses": {
            script.name: problems or ["right, though marked as a known miss"]
            for script, problems in results.items()
            if bool(problems) != script.known_miss
        },
        "known_misses": [each.name for each in results if each.known_miss and results[each]],
        "skipped": [script.name for script in chosen if script not in results],
    }


def part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a part such as 2/3")
    return int(found[1]), int(found[2])


def has_a_gpu() -> bool:
    """Asks in a fork: given a MIG UUID, torch starts CUDA to answer, and no fork could use it."""
    if (child := os.fork()) == 0:
        os._exit(0 if torch.cuda.is_available() else 1)
    return os.waitpid(child, 0)[1] == 0


def choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Script]:
    known = [*GROUPS, *SHARDED, *(NEED_AN_ENVIRONMENT if options.python else ())]
    if unknown := set(options.groups) - set(known):
        parser.error(f"cannot run {', '.join(unknown)}: the groups are {', '.join(known)}")
    if options.python and (options.device != "cpu" or options.large or options.plain):
        parser.error("--python goes with none of --device cuda, --large and --plain")
    if not options.python and not at_least("2.4"):
        parser.error(f"the scripts need torch 2.4 or later, and this is {torch.__version__}")
    if options.device == "cuda" and not has_a_gpu():
        parser.error("--device cuda: this torch finds no usable GPU")
    number, parts = options.part
    named = [script for script in scripts(options.groups) if options.k in script.name]
    return named[number - 1 :: parts] or parser.error("no script is chosen")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", default=GROUPS, metavar="GROUP")
    add("-k", default="", help="only scripts whose name has this text")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--part", type=part, default=(1, 1), metavar="N/M", help="every Mth script, from the Nth")
    add("--large", action="store_true", help="as if each activation alone overfilled the op log")
    add("--json", type=Path, metavar="FILE", help="also write the score there")
    add("--python", help="run the real command, in this environment")
    add("--plain", action="store_true", help="also run unwatched, and compare what is printed")
    add("--verbose", action="store_true")
    options = parser.parse_args()
    chosen = choose(parser, options)
    if options.large:
        op_log.MOST_BYTES = 0
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # imports the compiler once, for every fork
    result = score(chosen, options)
    print(
        "{device}, part {part}: right cause {right_cause} and line {right_line} of {broken}; "
        "{false_alarms} false alarms in {healthy};".format(**result),
        f"{len(result['misses'])} new misses, {len(result['skipped'])} skipped",
    )
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    return int(bool(result["misses"]))


if __name__ == "__main__":
    sys.exit(main())
