"""Which files make up a checkpoint's folder, and which should be there and are not."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ampsuite.diagnose.checkpoints.formats import DATA, METADATA
from ampsuite.diagnose.checkpoints.tensors import Tensor
from ampsuite.diagnose.checkpoints.unpickling import Entry, Node, is_optimizer
from ampsuite.errors import UserError

MAX_ENTRIES = 100_000
_MAX_INDEX_BYTES = 64 * 2**20
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pt.tar", ".pth.tar", METADATA)
_OTHER_FORMATS = (".gguf", ".h5", ".msgpack", ".npy", ".npz", ".onnx")
_ANOTHER_CHECKPOINT = re.compile(r"checkpoint[-_]\d+")


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)  # a missing one is among them
    skipped: list[str] = field(default_factory=list)  # each with its reason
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
            listing.skipped.append(f"{tag}: missing, although `latest` names it")
        elif path.suffix in _OTHER_FORMATS:
            listing.other_formats.append(path)
    if not files:
        hint = f"; {listing.skipped[-1]}" if listing.skipped else ""
        raise UserError(f"{root}: this folder holds no checkpoint files{hint}")
    names = [file.relative_to(root).as_posix() for file in files]
    listing.files = sorted({*files, *(root / name for name in _implied_names(names))})
    return listing


def _walk(root: Path, listing: Listing) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        listing.skipped.append(f"{error.filename}: {error.strerror}")

    seen, count = {root.resolve()}, 0
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (count := count + len(folders) + len(names)) > MAX_ENTRIES:
            raise UserError(f"{root}: over {MAX_ENTRIES:,} files; name one checkpoint's folder")
        below, folders[:] = sorted(Path(parent, name) for name in folders if name[0] != "."), []
        for folder in below:
            if _ANOTHER_CHECKPOINT.fullmatch(folder.name):
                listing.skipped.append(f"{folder}: another checkpoint; inspect it by itself")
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


_SHARD = re.compile(r"-(\d{1,5})-of-(\d{1,5})\.")
# Not every "rank": lora_rank8.pt has no siblings.
_RANK = re.compile(
    r"(?:(?:^|/|[dmpt]p_|fsdp_|optimizer_|\d_)rank_?|consolidated\.|rng_state_)(\d{1,4})(?!\d)"
)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,4})_rank")
_NO_WEIGHTS = re.compile(r"(rng_state(_\d+)?|scheduler(_\d+)?|scaler|training_args)\.\w+")


def _implied_names(names: Iterable[str]) -> Iterator[str]:
    """Every name in each numbered series that these names belong to."""
    series: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        for match in (*_SHARD.finditer(name), *_RANK.finditer(name)):
            series[name[: match.start(1)], name[match.end(1) :]].append(match[1])
    for (before, after), present in series.items():
        example, numbers = f"{before}{present[0]}{after}", list(map(int, present))
        expected = range(max(numbers) + 1)
        if (shard := _SHARD.search(example)) and shard.start(1) == len(before):
            first = min(*numbers, 1)  # a few writers count from 0
            expected = range(first, first + int(shard[2]))
        elif world := _WORLD_SIZE.search(example):
            expected = range(int(world[1]))
        width = min(map(len, present))
        yield from (f"{before}{number:0{width}}{after}" for number in expected)


def lacking(by_file: Mapping[str, Sequence[Entry]]) -> Iterator[str]:
    """What a folder lacks, going by the contents of the files that were read."""
    names = [PurePosixPath(name) for name in by_file]
    entries = [
        entry
        for name in names
        if not _NO_WEIGHTS.fullmatch(name.name)
        for entry in by_file[str(name)]
    ]
    if not any(map(_is_weight, entries)):
        yield "it holds no model weights"
    has_optimizer = any("optim" in name for name in by_file) or any(
        is_optimizer(entry.value) for entry in entries
    )
    if not has_optimizer and any(name.name in ("scheduler.pt", "scheduler.bin") for name in names):
        yield "it holds a scheduler and no optimizer"
    for folder in sorted({name.parent for name in names if name.name.endswith("_states.pt")}):
        beside = {name.name: by_file[str(name)] for name in names if name.parent == folder}
        yield from (f"{folder} {gap}" for gap in _deepspeed_gaps(beside))


def _is_weight(entry: Entry) -> bool:
    is_float = isinstance(entry.value, Tensor) and "float" in entry.value.dtype
    return is_float and not entry.is_in_optimizer


def _deepspeed_gaps(files: Mapping[str, Sequence[Entry]]) -> Iterator[str]:
    """The last rank's file leaves no gap in the numbers, but the others count it."""
    models = [name for name in files if name.endswith("_model_states.pt")]
    optimizers = [name for name in files if name.endswith("_optim_states.pt")]
    if optimizers and not models:
        yield "holds DeepSpeed's optimizer states and no model states"
    for entry in files[models[0]][:1] if models else []:
        saved = entry.value if isinstance(entry.value, Node) else Node()
        data, model = (saved.get(key) for key in ("dp_world_size", "mp_world_size"))
        if not (isinstance(data, int) and isinstance(model, int)):
            continue
        # Without ZeRO, the optimizer is saved with the model.
        if saved.get("optimizer") is None and len(optimizers) < data * model:
            yield f"holds {len(optimizers)} of {data * model} ranks' optimizer states"
        # Stage 3 splits the model states too.
        expected = model * (data if models[0].startswith("zero_") else 1)
        if len(models) < expected:
            yield f"holds {len(models)} of {expected} ranks' model states"
