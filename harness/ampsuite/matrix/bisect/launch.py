"""Runs a user's script in a torch environment, and writes down how it failed.

Usage: python -m ampsuite.matrix.bisect.launch FAILURE_FILE SOURCE_FILE SCRIPT [ARGS]

SOURCE_FILE holds the script's text in UTF-8, as it was when the search began.
"""

import json
import sys
import traceback
import types
from pathlib import Path


def _describe(error: BaseException, script: Path) -> dict[str, str]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    lines = str(error).strip().splitlines() or [""]
    # An error that relays a worker's traceback has its point in the last line.
    text = lines[-1] if "Traceback (most recent call last)" in str(error) else lines[0]
    if not text and frame.filename == str(script):
        text = frame.line or ""  # tells one bare assert of the script from another
    return {"type": type(error).__name__, "text": text[:2000], "function": frame.name}


def main() -> None:
    failure_file, source_file, script = map(Path, sys.argv[1:4])
    sys.argv = sys.argv[3:]
    sys.path[0] = str(script.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(script)
    try:
        source = source_file.read_text(encoding="utf-8")
        exec(compile(source, str(script), "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        if not (isinstance(error, SystemExit) and isinstance(error.code, int | None)):
            failure_file.write_text(json.dumps(_describe(error, script)), encoding="utf-8")
        raise


if __name__ == "__main__":
    main()
