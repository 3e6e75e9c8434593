"""What a checkpoint's files say should be beside them: shards, ranks, weights, an optimizer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from ampsuite.diagnose.checkpoints.optimizers import is_optimizer
from ampsuite.diagnose.checkpoints.tensors import Tensor
from ampsuite.diagnose.checkpoints.tree import Entry, Node

_SHARD = re.compile(r"-(\d{1,5})-of-(\d{1,5})\.")
# Not every "rank": lora_rank8.pt has no siblings.
_RANK = re.compile(
    r"(?:(?:^|/|[dmpt]p_|fsdp_|optimizer_|\d_)rank_?|consolidated\.|rng_state_)(\d{1,4})(?!\d)"
)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,4})_rank")
_NO_WEIGHTS = re.compile(r"(rng_state(_\d+)?|scheduler(_\d+)?|scaler|training_args)\.\w+")


def implied_names(names: Iterable[str]) -> Iterator[str]:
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
    in_optimizer = any(is_optimizer(each.value) for each in entry.ancestors())
    return isinstance(entry.value, Tensor) and "float" in entry.value.dtype and not in_optimizer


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
        expected = model * (
            data if models[0].startswith("zero_") else 1
        )  # stage 3 splits these too
        if len(models) < expected:
            yield f"holds {len(models)} of {expected} ranks' model states"
