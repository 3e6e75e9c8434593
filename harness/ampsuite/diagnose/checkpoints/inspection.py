"""Reads a checkpoint's files one at a time, judges them as a whole, and prints the result."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.common.text import counted
from ampsuite.diagnose.checkpoints import checks
from ampsuite.diagnose.checkpoints.checks import Inspection
from ampsuite.diagnose.checkpoints.folders import lacking, list_folder
from ampsuite.diagnose.checkpoints.formats import METADATA, opened
from ampsuite.diagnose.checkpoints.tensors import Stats, Tensor, Unreadable
from ampsuite.diagnose.checkpoints.unpickling import Entry, Node, is_optimizer, walk
from ampsuite.diagnose.formatting import as_terminal_text, finding_lines, wrap
from ampsuite.errors import UserError

_SHOWN = 5  # entries for each finding; JSON has them all


@dataclass
class _Contents:
    by_file: dict[str, list[Entry]] = field(default_factory=dict)
    tensors: list[tuple[Entry, Stats]] = field(default_factory=list)
    scalers: list[checks.SavedScaler] = field(default_factory=list)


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
    stated = checks.stated_precision(entries)
    stated = (precision, f"--precision is {precision}") if precision else stated
    fused = fused or (len(optimizers) == 1 and checks.asks_for_fused(entries))
    checks.check_numbers(contents.tensors, inspection)
    checks.check_fused(optimizers, fused, inspection)
    checks.check_updates(optimizers, contents.tensors, inspection)
    checks.check_scalers(contents.scalers, stated, inspection)
    # A file of weights alone is not meant for resuming, and an unread file may hold the scaler.
    if optimizers and not (contents.scalers or inspection.unreadable):
        checks.check_missing_scaler(optimizers, contents.tensors, stated, inspection)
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
    inspection.unreadable += listing.skipped
    if listing.other_formats:
        example = listing.other_formats[0].name
        inspection.notes.append(f"Not checked: files in other formats, such as {example}.")


def _read(file: Path, name: str, label: str, contents: _Contents, inspection: Inspection) -> None:
    try:
        with opened(file, inspection.unreadable.append) as root:
            entries = walk(Node({label: root}))[1:]
            tensors = [
                (each, each.value.stats()) for each in entries if isinstance(each.value, Tensor)
            ]
            scalers = [scaler for entry in entries if (scaler := checks.as_scaler(entry))]
    except Unreadable as error:
        inspection.unreadable.append(f"{file}: {error}")
        return
    contents.by_file[name] = entries
    # Each rank saves its own copy of a scaler.
    earlier = {scaler.scale for scaler in contents.scalers}
    contents.scalers += [scaler for scaler in scalers if scaler.scale not in earlier]
    contents.tensors += tensors
    inspection.files.append(name)
    inspection.tensors += len(tensors)
    inspection.values += sum(stats.values for _, stats in tensors)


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


def as_json(inspection: Inspection) -> str:
    data = dataclasses.asdict(inspection)
    data["scales"] = [scale if math.isfinite(scale) else None for scale in inspection.scales]
    for finding in data["findings"]:
        finding["case"] = finding["scenario"].partition(":")[0]
    return json.dumps(data, indent=2)


def as_text(inspection: Inspection) -> str:
    seen = [
        counted(len(inspection.files), "file"),
        counted(inspection.tensors, "tensor"),
        counted(inspection.values, "floating-point value"),
        counted(inspection.optimizers, "optimizer"),
        *(f"loss scale {scale:g}" for scale in inspection.scales),
    ]
    lines = [f"Read {', '.join(seen)} ({inspection.layout} layout)."]
    for finding in inspection.findings:
        more = len(finding.where) - _SHOWN
        lines.append("")
        lines += finding_lines(
            f"{finding.cause}: {finding.message}",
            quoted=finding.where[:_SHOWN] + [f"and {more:,} more"] * (more > 0),
            fix=finding.fix,
            scenario=finding.scenario,
        )
    if not inspection.findings:
        lines.append(
            "No finding in what could be read." if inspection.unreadable else "No finding."
        )
    if inspection.notes:
        lines += ["", *(line for note in inspection.notes for line in wrap(f"Note: {note}"))]
    return as_terminal_text(lines)
