"""Has another Python run the audit. Needs no torch."""

import pickle
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ampsuite.common.processes import ending
from ampsuite.diagnose.audit.results import AuditReport
from ampsuite.errors import UserError

_CHILD = Path(__file__).resolve().with_name("child.py")


def audit_in(python: str, file: Path, function: str, **options: Any) -> AuditReport:
    with tempfile.TemporaryDirectory(prefix="ampsuite-audit-") as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((str(file), function, options)))
        status = subprocess.run([python, _CHILD, exchange]).returncode
        answer = pickle.loads(exchange.read_bytes())
    if isinstance(answer, AuditReport):
        return answer
    raise answer if isinstance(answer, UserError) else UserError(f"the audit {ending(status)}")
