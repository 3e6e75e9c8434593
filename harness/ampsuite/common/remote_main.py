"""The child's end of a `Remote`. It runs as a script, and needs only the standard library."""

import importlib.util
import os
import pickle
import pkgutil
import sys
from multiprocessing.connection import Connection
from pathlib import Path

PROTOCOL = 5  # of pickle: the two Pythons may differ


def _import_ampsuite() -> None:
    """By location, so that nothing in or beside the package shadows the user's own modules."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder) != here]
    spec = importlib.util.spec_from_file_location("ampsuite", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _serve(connection: Connection) -> None:
    from ampsuite.errors import UserError

    factory, arguments = pickle.loads(connection.recv_bytes())
    target = pkgutil.resolve_name(factory)(*arguments)
    while True:
        try:
            method, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            result = getattr(target, method)(*arguments)
        except UserError as error:
            result = error
        connection.send_bytes(pickle.dumps(result, PROTOCOL))


if __name__ == "__main__":
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    _import_ampsuite()
    _serve(Connection(descriptor))
