"""Runs every script on this interpreter's torch, and writes the outcomes into bugs.json."""

import ast
import json
import multiprocessing
import runpy
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
SCRIPTS, DATA = HERE / "scripts", HERE / "bugs.json"
OUTCOMES = {0: "clean", 1: "shows", 2: "missing"}


def run(script: Path) -> None:
    sys.path.insert(0, str(SCRIPTS))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:  # Python would exit with 1, which means that the bug shows
        print(repr(error))
        sys.exit(3)


def outcome(script: Path) -> str:
    """Forked, so that torch is imported once and no script sees another's state."""
    child = multiprocessing.get_context("fork").Process(target=run, args=(script,))
    child.start()
    child.join(120)
    child.kill()
    return OUTCOMES.get(child.exitcode, "broken")


def main() -> None:
    release = torch.__version__.partition("+")[0]
    known = json.loads(DATA.read_text()) if DATA.exists() else {}
    bugs = {}
    for script in sorted(set(SCRIPTS.glob("*.py")) - {SCRIPTS / "verdict.py"}):
        print(script.stem, end=": ", flush=True)
        title, source = ast.get_docstring(ast.parse(script.read_text())).split("\n\n")
        releases = known.get(script.stem, {}).get("releases", {}) | {release: outcome(script)}
        bugs[script.stem] = {"title": title, "source": source, "releases": releases}
    DATA.write_text(json.dumps(bugs, indent=2) + "\n")
    sys.exit(any(bug["releases"][release] == "broken" for bug in bugs.values()))


if __name__ == "__main__":
    main()
