"""Reads a checkpoint's files one at a time, and then judges them as a whole."""

from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.diagnose.checkpoints.distributed_files import METADATA
from ampsuite.diagnose.checkpoints.folders import list_folder
from ampsuite.diagnose.checkpoints.gaps import lacking
from ampsuite.diagnose.checkpoints.model import Inspection, Unreadable
from ampsuite.diagnose.checkpoints.numbers import check_numbers
from ampsuite.diagnose.checkpoints.optimizers import check_fused, is_optimizer
from ampsuite.diagnose.checkpoints.reading import opened
from ampsuite.diagnose.checkpoints.scalers import SavedScaler, as_scaler, check_scalers
from ampsuite.diagnose.checkpoints.settings import asks_for_fused, stated_precision
from ampsuite.diagnose.checkpoints.tensors import Census, Tensor
from ampsuite.diagnose.checkpoints.tree import Entry, Node, walk
from ampsuite.errors import UserError


@dataclass
class _Contents:
    by_file: dict[str, list[Entry]] = field(default_factory=dict)
    nonfinite: list[tuple[Entry, Census]] = field(default_factory=list)
    scalers: list[SavedScaler] = field(default_factory=list)


def inspect_checkpoint(path: Path, precision: str | None = None, fused: bool = False) -> Inspection:
    """`precision` and `fused` describe the run that will resume, which a file seldom does."""
    inspection, contents = Inspection(), _Contents()
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if path.is_dir():
        _read_folder(path, contents, inspection)
    else:
        # Alone, a file's name is no part of its entries' paths, unless it is all that names them.
        _read(path, path.name, path.name if "scaler" in path.name else "", contents, inspection)
    if not inspection.files:
        raise UserError(inspection.unreadable[0])

    entries = [entry for each in contents.by_file.values() for entry in each]
    optimizers = [entry for entry in entries if is_optimizer(entry.value)]
    inspection.optimizers = len(optimizers)
    inspection.layout = _layout(entries, inspection.files)
    stated = (precision, f"--precision is {precision}") if precision else stated_precision(entries)
    check_numbers(contents.nonfinite, inspection)
    check_fused(optimizers, fused or (len(optimizers) == 1 and asks_for_fused(entries)), inspection)
    check_scalers(contents.scalers, stated, inspection)
    _note_unchecked(entries, inspection)
    if not (inspection.values or optimizers or contents.scalers or inspection.unreadable):
        raise UserError(
            f"{path}: it holds no float tensor, optimizer or scaler, so nothing was checked"
        )
    return inspection


def _read_folder(folder: Path, contents: _Contents, inspection: Inspection) -> None:
    try:
        listing = list_folder(folder)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
    for file in listing.files:
        name = file.relative_to(folder).as_posix()
        _read(file, name, name.removesuffix(METADATA).rstrip("/"), contents, inspection)
    if not inspection.unreadable:  # or what is lacking may be in the file that was not read
        inspection.unreadable += [f"{folder}: {gap}" for gap in lacking(contents.by_file)]
    inspection.unreadable += listing.passed_over
    if listing.other_formats:
        example = listing.other_formats[0].name
        inspection.notes.append(f"Not checked: files in other formats, such as {example}.")


def _read(file: Path, name: str, label: str, contents: _Contents, inspection: Inspection) -> None:
    try:
        with opened(file, inspection.unreadable.append) as root:
            entries = walk(Node({label: root}))[1:]
            counted = [
                (each, each.value.census()) for each in entries if isinstance(each.value, Tensor)
            ]
            scalers = [scaler for entry in entries if (scaler := as_scaler(entry))]
    except Unreadable as error:
        inspection.unreadable.append(f"{file}: {error}")
        return
    contents.by_file[name] = entries
    # Each rank saves its own copy of a scaler.
    earlier = {scaler.scale for scaler in contents.scalers}
    contents.scalers += [scaler for scaler in scalers if scaler.scale not in earlier]
    contents.nonfinite += [(entry, census) for entry, census in counted if census.nonfinite]
    inspection.files.append(name)
    inspection.tensors += len(counted)
    inspection.values += sum(census.values for _, census in counted)


def _layout(entries: list[Entry], files: list[str]) -> str:
    if any(name.endswith("_model_states.pt") for name in files):
        return "DeepSpeed"
    if any(name.endswith(METADATA) for name in files):
        return "distributed"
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
