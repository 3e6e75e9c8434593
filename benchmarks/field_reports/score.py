"""Scores the doctor and `explain` on the field reports, whose README gives the method.

Each script runs in a fork of this process, or with --python under the real command. Neither tool
sees a report's name. The exit status is 0 whatever the score.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import doctor_accuracy  # noqa: E402
import torch  # noqa: E402
from doctor_scripts import Script  # noqa: E402

Answer = dict[str, Any]


def diagnose(path: Path, python: str | None) -> Answer:
    source = path.read_text(encoding="utf-8")
    script = Script("train", None, source, frozenset())
    if python:
        diagnosis = doctor_accuracy.run_for_real(script, python)
    else:
        diagnosis, _ = doctor_accuracy.run(script, "cpu")
    return {
        "findings": [
            {"cause": found.cause, "file": Path(found.file or "").name, "line": found.line}
            for found in diagnosis.findings
        ],
        "crashed": bool(diagnosis.crash),
        "doctor_failed": bool(diagnosis.own_faults),
    }


def explain(log: Path) -> tuple[list[str], bool]:
    """The causes in order, and whether `explain` says that it cannot tell them apart."""
    command = [sys.executable, "-m", "ampsuite", "explain", "--json", "-"]
    done = subprocess.run(command, input=log.read_bytes(), stdout=subprocess.PIPE)
    found = json.loads(done.stdout)
    return [each["cause"] for each in found["causes"]], found["ambiguous"]


def answer(stem: Path, label: dict[str, Any], options: argparse.Namespace) -> Answer:
    offered, cannot_tell = explain(stem.with_suffix(".log"))
    result: Answer = {
        "wanted": label["causes"],
        "error_line": bool(label["error_line"]),
        "explain": offered,
        "explain_cannot_tell": cannot_tell,
        "explain_right": bool(offered) and not cannot_tell and offered[0] in label["causes"],
    }
    if label["not_scripted"] or options.explain_only:
        return result
    broken = diagnose(stem.with_suffix(".py"), options.python)
    fixed = diagnose(stem.with_name(f"{stem.name}_fixed.py"), options.python)
    first = next(iter(broken["findings"]), None)
    right_cause = bool(first) and first["cause"] in label["causes"]
    return result | {
        "doctor": broken,
        "doctor_on_fixed": fixed,
        "right_cause": right_cause,
        "right_line": (
            right_cause and first["file"] == "train.py" and first["line"] in label["lines"]
        ),
        "fixed_is_clean": not any(fixed.values()),
    }


def scores(answers: dict[str, Answer]) -> dict[str, dict[str, Any]]:
    def tally(key: str, among: Callable[[Answer], bool]) -> dict[str, Any]:
        counted = {name: each[key] for name, each in answers.items() if key in each and among(each)}
        missed = [name for name, right in counted.items() if not right]
        return {"right": len(counted) - len(missed), "of": len(counted), "missed": missed}

    return {
        "doctor: right cause first": tally("right_cause", bool),
        "doctor: right cause and line": tally("right_line", bool),
        "doctor: nothing said of the fixed script": tally("fixed_is_clean", bool),
        "explain, with an error line": tally("explain_right", lambda each: each["error_line"]),
        "explain, without one": tally("explain_right", lambda each: not each["error_line"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("json", type=Path, metavar="FILE", help="where to write each answer")
    add("--python", help="run the real command, in this environment")
    add("--explain-only", action="store_true", help="do not run the doctor")
    add("--folder", type=Path, default=HERE, help="another labels.json and reports/")
    options = parser.parse_args()
    labels = json.loads((options.folder / "labels.json").read_text(encoding="utf-8"))
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # imports the compiler once, for every fork
    answers = {
        name: answer(options.folder / "reports" / name, label, options)
        for name, label in labels.items()
    }
    result = {"torch": str(torch.__version__), "scores": scores(answers), "answers": answers}
    options.json.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    for title, score in result["scores"].items():
        print(f"{title}: {score['right']} of {score['of']}")
    if unnamed := [name for name, label in labels.items() if not label["causes"]]:
        print(f"counted as misses, as no id names their cause: {', '.join(unnamed)}")


if __name__ == "__main__":
    main()
