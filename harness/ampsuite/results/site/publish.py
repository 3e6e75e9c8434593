"""Swaps a new report in for the last one, and leaves every other file alone.

Each file of a report begins with a comment that holds its own address. So a later build knows
its files without a manifest, and a copy that someone made under another name is theirs.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from ampsuite.errors import UserError
from ampsuite.results.site.addresses import CASE_FOLDER, CSV_ADDRESS, FINDING_FOLDER, TABLE_FOLDER
from ampsuite.results.table.export import CSV_HEADER


def publish(files: Iterable[tuple[str, str]], out: Path) -> None:
    """`files` are (address, text), in the order of swapping. The caller holds the lock."""
    work = out / ".report-draft"
    shutil.rmtree(work, ignore_errors=True)  # left by a build that was killed
    try:
        addresses = []
        for address, text in files:
            _refuse_to_overwrite(out, address)
            draft = work / "new" / address
            draft.parent.mkdir(parents=True, exist_ok=True)
            stamp = b"" if address == CSV_ADDRESS else _stamp(address) + b"\n"
            draft.write_bytes(stamp + text.encode(errors="replace"))
            addresses.append(address)
        _swap(addresses, work, out)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    current = set(addresses)
    folders = (out / name for name in (CASE_FOLDER, FINDING_FOLDER, TABLE_FOLDER))
    for page in [page for folder in folders for page in folder.glob("*.html")]:
        address = page.relative_to(out).as_posix()
        if address not in current and _is_ours(out, address):
            page.unlink()


def _stamp(address: str) -> bytes:
    if address == CSV_ADDRESS:  # CSV has no comments, so its first columns stand for one
        return CSV_HEADER.partition(",samples_per_s")[0].encode()
    form = "<!-- {} -->" if address.endswith(".html") else "/* {} */"
    return form.format(f"Made by ampsuite report: {address}").encode(errors="replace")


def _is_ours(out: Path, address: str) -> bool:
    if not (out / address).is_file():
        return False
    with (out / address).open("rb") as file:
        return _stamp(address) in file.read(512)


def _refuse_to_overwrite(out: Path, address: str) -> None:
    path = out / address
    if (path.exists() or path.is_symlink()) and not _is_ours(out, address):
        raise UserError(f"{path}: not made by ampsuite report; move it, or choose another --out")


def _swap(addresses: list[str], work: Path, out: Path) -> None:
    swapped: list[tuple[Path, Path]] = []
    try:
        for number, address in enumerate(addresses):
            target, backup = out / address, work / str(number)
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                shutil.copy2(target, backup)
            swapped.append((target, backup))
            (work / "new" / address).replace(target)
    except BaseException:
        for target, backup in swapped:
            if backup.exists():
                backup.replace(target)
            else:
                target.unlink(missing_ok=True)
        raise
