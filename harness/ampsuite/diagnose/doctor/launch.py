"""Runs a script under the doctor in another process, and merges its ranks' reports. No torch."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ampsuite.common.processes import status_name
from ampsuite.diagnose.doctor.diagnosis import Diagnosis, Finding, arrange
from ampsuite.errors import UserError

_BOOT = Path(__file__).resolve().parent / "boot"
_NO_GPU = re.compile(
    r"no NVIDIA driver|not compiled with CUDA|No CUDA GPUs|object on a CUDA device|Cannot "
    r"initialize CUDA|CUDA driver version is insufficient|only supported with GPUs|No supported "
    r"gpu backend|(cuda|gpu)\b.*\b(not available|unavailable|required)"
    r"|(needs|requires) .*(cuda|gpu)",
    re.IGNORECASE,
)
_TRY_EMULATION = (
    "This script is written for a CUDA GPU. `ampsuite doctor --emulate-cuda` runs it unchanged "
    "on the CPU, under CUDA's rules."
)
_EMULATED = (
    "Emulated: casts and refusals were CUDA's, and every kernel was the CPU's. A GPU may round "
    "differently, or have a 16-bit kernel that the CPU lacks. No time or memory figure is a GPU's."
)


def script_path(name: str, python: str) -> str:
    """The script, or a launcher such as torchrun that is installed beside the interpreter."""
    path = Path(name)
    if path.suffix == ".ipynb":
        raise UserError(f"{name} is a notebook: put `with ampsuite.watch():` around its training")
    if path.is_file() or (path / "__main__.py").is_file():
        return name
    if path.name == name and (Path(python).parent / name).is_file() and "python" not in name:
        return str(Path(python).parent / name)
    raise UserError(
        f"{name}: {'a folder with no __main__.py' if path.is_dir() else 'no such script'}"
    )


def diagnose(
    python: str, arguments: list[str], max_steps: int | None, emulate_cuda: bool = False
) -> tuple[Diagnosis, int]:
    """Runs the script. Returns its diagnosis, and its own exit status as a shell would give it."""
    with tempfile.TemporaryDirectory(
        prefix="ampsuite-doctor-", ignore_cleanup_errors=True
    ) as folder:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH")))),
            "AMPSUITE_DOCTOR_REPORTS": folder,
            "AMPSUITE_DOCTOR_MAX_STEPS": str(max_steps or 0),
            "AMPSUITE_DOCTOR_EMULATES_CUDA": "1" if emulate_cuda else "",
            **({"CUDA_VISIBLE_DEVICES": ""} if emulate_cuda else {}),
        }
        script = subprocess.Popen([python, *arguments], env=environment, close_fds=False)
        with _signals_go_to(script):
            status = script.wait()
        diagnosis = collect(Path(folder), status, emulate_cuda)
        return diagnosis, status if status >= 0 else 128 - status


def collect(folder: Path, status: int, emulated: bool = False) -> Diagnosis:
    """The diagnosis of a finished run, from the files that its processes left in the folder."""
    if (refused := folder / "refused.txt").exists():
        raise UserError(refused.read_text(encoding="utf-8"))
    diagnosis = merge_reports(folder, failed=status != 0)
    if (failed := folder / "failed.txt").exists():
        diagnosis.notes.append(f"The doctor could not start: {failed.read_text(encoding='utf-8')}")
        diagnosis.own_faults += 1
    elif not status and not any(folder.glob("*.json")):
        diagnosis.notes.append("The script never imported torch.")
    if status and not diagnosis.crash:
        # With no error to judge, any finding counts as the reason.
        diagnosis.crash, diagnosis.crash_explained = status_name(status), bool(diagnosis.findings)
    diagnosis.emulated = emulated
    if emulated:
        diagnosis.notes.append(_EMULATED)
    elif diagnosis.seen.scaler_disabled_itself or _NO_GPU.search(diagnosis.crash or ""):
        diagnosis.notes.append(_TRY_EMULATION)
    return diagnosis


@contextlib.contextmanager
def _signals_go_to(script: "subprocess.Popen[bytes]") -> Iterator[None]:
    """The script decides what a signal means. The doctor stays to report."""

    def forward(number: int, _: object) -> None:
        if number == signal.SIGINT:
            # A terminal's Ctrl-C has reached the script already, and a second would cut short
            # its clean-up.
            if _is_in_foreground():
                return
            with contextlib.suppress(subprocess.TimeoutExpired):
                script.wait(2)
        script.send_signal(number)

    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.name == "nt" or os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class RankStep(NamedTuple):
    """One step of one rank, as `session.RankLog` wrote it."""

    number: int
    collectives: int | None
    scale: float | None
    skipped: bool
    file: str
    line: int


def merge_reports(folder: Path, failed: bool) -> Diagnosis:
    """One diagnosis from each process's report, with any disagreement between ranks."""
    reports = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    reports = sorted(reports, key=lambda report: report["log"]["rank"] or 0)
    parts = [
        Diagnosis.from_json(report["if_it_failed" if failed else "diagnosis"]) for report in reports
    ]
    if not parts:
        return Diagnosis()
    # A launcher's own crash only repeats its worker's.
    if any(part.crash and not _is_launchers(part) for part in parts):
        for launcher in filter(_is_launchers, parts):
            launcher.findings, launcher.crash, launcher.crash_explained = [], None, False
    findings = [
        dataclasses.replace(finding, ranks=() if rank is None else (rank,))
        for part, rank in zip(parts, (report["log"]["rank"] for report in reports), strict=True)
        for finding in part.findings
    ]
    logs = [report["log"] for report in reports if report["log"]["steps"]]
    disagreements = (
        _disagreement(logs[0], other) for other in logs[1:] if other["rank"] != logs[0]["rank"]
    )
    findings += [each for each in disagreements if each is not None][:1]

    busiest = max(parts, key=_work_done)
    crashed = sorted(
        (part for part in parts if part.crash), key=lambda p: not p.seen.backward_passes
    )
    is_relayed = len(parts) > 1 and not any(part.seen.backward_passes for part in crashed)
    return Diagnosis(
        findings=findings if len(parts) == 1 else arrange(findings),
        seen=busiest.seen,
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        crash=crashed[0].crash if crashed else None,
        crash_explained=any(part.crash_explained for part in parts)
        or bool(findings and is_relayed),
        own_faults=sum(part.own_faults for part in parts),
    )


def _is_launchers(part: Diagnosis) -> bool:
    return (part.crash or "").startswith(("ProcessRaisedException", "ChildFailedError"))


def _work_done(part: Diagnosis) -> tuple[int, int, int]:
    return part.seen.steps_applied, part.seen.backward_passes, part.seen.forward_passes


def _disagreement(one: dict[str, Any], other: dict[str, Any]) -> Finding | None:
    """The first step at which two ranks used different scales, or only one of them skipped."""
    mine, theirs = ([RankStep(*row) for row in log["steps"]] for log in (one, other))
    ranks = (one["rank"], other["rank"])
    # With uneven inputs a step's number differs between ranks; the count of collectives does not.
    by_number = one["done"] == other["done"] or not all(row.collectives for row in mine + theirs)
    their_rows = _keyed(theirs, by_number)
    for key, row in _keyed(mine, by_number).items():
        peer = their_rows.get(key)
        if peer is None or None in (row.scale, peer.scale):
            continue
        if row.skipped != peer.skipped:
            skipping, stepping = ranks if row.skipped else reversed(ranks)
            evidence = f"Rank {skipping} skipped this step, and rank {stepping} applied it."
        elif row.scale != peer.scale:
            evidence = (
                f"Rank {ranks[0]} scaled by {row.scale:g}, and rank {ranks[1]} by {peer.scale:g}."
            )
        else:
            continue
        return Finding("ranks-disagree", row.file, row.line, row.number, evidence, ranks=ranks)
    return None


def _keyed(rows: list[RankStep], by_number: bool) -> dict[tuple[Any, ...], RankStep]:
    return {(row.number if by_number else row.collectives, row.line): row for row in rows}
