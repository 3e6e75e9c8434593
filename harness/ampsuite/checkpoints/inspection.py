"""Reads a checkpoint's files one at a time, and then judges them as a whole."""

from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.checkpoints.model import Inspection, Unreadable
from ampsuite.checkpoints.numbers import check_numbers
from ampsuite.checkpoints.optimizers import check_fused, is_optimizer
from ampsuite.checkpoints.reading import checkpoint_files, opened
from ampsuite.checkpoints.scalers import SavedScaler, as_scaler, check_scalers
from ampsuite.checkpoints.settings import asks_for_fused, stated_precision
from ampsuite.checkpoints.tensors import Census, Tensor
from ampsuite.checkpoints.tree import Entry, Node, walk
from ampsuite.errors import UserError


@dataclass
class _Contents:
    entries: list[Entry] = field(default_factory=list)
    nonfinite: list[tuple[Entry, Census]] = field(default_factory=list)
    scalers: list[SavedScaler] = field(default_factory=list)


def inspect_checkpoint(path: Path, precision: str | None = None, fused: bool = False) -> Inspection:
    """`precision` and `fused` describe the run that will resume, which a file seldom does."""
    inspection, contents = Inspection(), _Contents()
    try:
        files = checkpoint_files(path)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
    for file in files:
        # Alone, a file's name is no part of its entries' paths, unless it is all that names them.
        label = file.name if path.is_dir() or "scaler" in file.name else ""
        try:
            _read(file, label, contents, inspection)
            inspection.files.append(file.name)
        except Unreadable as error:
            inspection.unreadable.append(f"{file}: {error}")
    if not inspection.files:
        raise UserError(inspection.unreadable[0])

    entries = contents.entries
    optimizers = [entry for entry in entries if is_optimizer(entry.value)]
    inspection.optimizers = len(optimizers)
    inspection.layout = _layout(entries, inspection.files)
    stated = (precision, f"--precision is {precision}") if precision else stated_precision(entries)
    check_numbers(contents.nonfinite, inspection)
    check_fused(optimizers, fused or (len(optimizers) == 1 and asks_for_fused(entries)), inspection)
    check_scalers(contents.scalers, stated, inspection)
    _note_unchecked(entries, inspection)
    if not (inspection.tensors or optimizers or contents.scalers or inspection.unreadable):
        raise UserError(f"{path}: it holds no tensor, optimizer or scaler, so nothing was checked")
    return inspection


def _read(file: Path, label: str, contents: _Contents, inspection: Inspection) -> None:
    with opened(file) as root:
        entries = walk(Node({label: root}))[1:]
        counted = [
            (each, each.value.census()) for each in entries if isinstance(each.value, Tensor)
        ]
        scalers = [scaler for entry in entries if (scaler := as_scaler(entry))]
    contents.entries += entries
    contents.scalers += scalers
    contents.nonfinite += [(entry, census) for entry, census in counted if census.nonfinite]
    inspection.tensors += len(counted)
    inspection.values += sum(census.values for _, census in counted)


def _layout(entries: list[Entry], files: list[str]) -> str:
    if any(isinstance(e.value, Node) and "pytorch-lightning_version" in e.value for e in entries):
        return "Lightning"
    marks = ("training_args.bin", "pytorch_model", "model.safetensors", "model-0", "adapter_model")
    return "Hugging Face" if any(name.startswith(marks) for name in files) else "plain"


def _note_unchecked(entries: list[Entry], inspection: Inspection) -> None:
    dtypes = {e.value.dtype for e in entries if isinstance(e.value, Tensor) and e.value.unsupported}
    if dtypes:
        inspection.notes.append(f"Not checked: tensors of {', '.join(sorted(dtypes))}.")
    arrays = [
        entry
        for entry in entries
        if isinstance(entry.value, Node)
        and entry.value.kind.endswith(("multiarray._reconstruct", "numeric._frombuffer"))
        and not any(word in entry.path.lower() for word in ("rng", "random"))
    ]
    if arrays:
        inspection.notes.append(f"Not checked: NumPy arrays, such as {arrays[0].path}.")
