"""Runs an audit in another environment, into which nothing is installed.

As a script, it reads a request from the file that it is given, and leaves its answer there.
"""

import importlib.util
import pickle
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parents[2]
    sys.path[:] = [folder for folder in sys.path if Path(folder) != package / "diagnose/audit"]
    # By location: what lies beside the package must not shadow the user's own packages.
    spec = importlib.util.spec_from_file_location("ampsuite", package / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from ampsuite.diagnose.audit.target import audit_target
    from ampsuite.errors import UserError

    exchange = Path(sys.argv[1])
    file, function, options = pickle.loads(exchange.read_bytes())
    try:
        answer: object = audit_target(Path(file), function, **options)
    except UserError as error:
        answer = error
    exchange.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main()
