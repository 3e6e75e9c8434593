"""Which files make up a checkpoint's folder, with those that should be there and are not."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ampsuite.diagnose.checkpoints.distributed_files import DATA, METADATA
from ampsuite.diagnose.checkpoints.gaps import implied_names
from ampsuite.errors import UserError

MAX_ENTRIES = 100_000
_MAX_INDEX_BYTES = 64 * 2**20
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pt.tar", ".pth.tar", METADATA)
_OTHER_FORMATS = (".gguf", ".h5", ".msgpack", ".npy", ".npz", ".onnx")
_ANOTHER_CHECKPOINT = re.compile(r"checkpoint[-_]\d+")


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)  # a missing one is among them
    passed_over: list[str] = field(default_factory=list)  # each with its reason
    other_formats: list[Path] = field(default_factory=list)


def list_folder(root: Path) -> Listing:
    listing = Listing()
    files: set[Path] = set()
    for path in _walk(root, listing):
        if path.name.endswith(_SUFFIXES):
            files.add(path)
        elif path.name.endswith(".index.json"):
            files.update(path.with_name(shard) for shard in _shards(path))
        elif path.suffix == DATA and not any(path.parent.glob(f"*{METADATA}")):
            files.add(path.with_name(METADATA))
        elif path.name == "latest" and not (tag := _deepspeed_tag(path)).exists():
            listing.passed_over.append(f"{tag}: missing, although `latest` names it")
        elif path.suffix in _OTHER_FORMATS:
            listing.other_formats.append(path)
    if not files:
        hint = f"; {listing.passed_over[-1]}" if listing.passed_over else ""
        raise UserError(f"{root}: this folder holds no checkpoint files{hint}")
    names = [file.relative_to(root).as_posix() for file in files]
    listing.files = sorted({*files, *(root / name for name in implied_names(names))})
    return listing


def _walk(root: Path, listing: Listing) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        listing.passed_over.append(f"{error.filename}: {error.strerror}")

    seen, count = {root.resolve()}, 0
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (count := count + len(folders) + len(names)) > MAX_ENTRIES:
            raise UserError(f"{root}: over {MAX_ENTRIES:,} files; name one checkpoint's folder")
        below, folders[:] = sorted(Path(parent, name) for name in folders if name[0] != "."), []
        for folder in below:
            if _ANOTHER_CHECKPOINT.fullmatch(folder.name):
                listing.passed_over.append(f"{folder}: another checkpoint; inspect it by itself")
            elif folder.resolve() not in seen:
                seen.add(folder.resolve())
                folders.append(folder.name)
        yield from (Path(parent, name) for name in names if name[0] != "." or name == METADATA)


def _shards(index: Path) -> set[str]:
    try:
        with index.open("rb") as file:
            shards = json.loads(file.read(_MAX_INDEX_BYTES))["weight_map"].values()
        return {Path(shard).name for shard in shards} - {""}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError(f"{index}: not a valid index of shards") from None


def _deepspeed_tag(latest: Path) -> Path:
    with latest.open("rb") as file:
        text = file.read(200).decode(errors="replace").strip()
    return latest.with_name(text) if re.fullmatch(r"\w[\w.-]*", text, re.ASCII) else latest
