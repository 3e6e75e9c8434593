"""Which cells each release gets: here or on each type of GPU, and for emulated profiles."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ampsuite.common.gpus import ANY_PROFILE, parse_profiles
from ampsuite.common.releases import CHANNELS
from ampsuite.common.settings import SbatchOptions, SlurmSettings
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Cell
from ampsuite.matrix.envs.environments import Environments, Target
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.matrix.slurm import asks_for_gpu


def lay_out(
    cell: Cell, narrowing: Sequence[str], cards: str | None, cluster: SlurmSettings, on_slurm: bool
) -> list[Cell]:
    """`cards` is a comma-separated list. One that Slurm is not asked for is emulated."""
    names = [name.strip().lower() for name in (cards or "").split(",") if name.strip()]
    every = cards is None or names == ["all"]
    real = [name for name in cluster.cards if on_slurm and (every or name in names)]
    whole = dataclasses.replace(cell, options=(*cell.options, *narrowing))
    cells = [_on_gpu(whole, name, cluster) for name in real]
    if not real:
        cells = [_on_gpu(whole, None, cluster) if on_slurm else whole]
    # A GPU of the cluster's that has no profile can only be run there.
    not_emulated = {*real, *(cluster.cards.keys() - ANY_PROFILE.keys())}
    emulated = [name for name in names if name not in not_emulated]
    if emulated or (cards is not None and not names):
        # Not narrowed: the profiles run a few cases of their own, which a selection would miss.
        profiles = tuple(parse_profiles(",".join(emulated)))
        cells.append(Cell(profiles=profiles, options=cell.options))
    return cells


def channels(environments: Environments, targets: Sequence[Target]) -> dict[Target, str | None]:
    """The name that each target's records go by, where its torch version is not enough.

    So it is with `latest` and `nightly`, and with an interpreter whose torch another target has.
    """
    for path in (target for target in targets if isinstance(target, Path)):
        with contextlib.suppress(Unavailable):  # it is told in its turn
            environments.identity(path)
    releases = {target: environments.version(target).partition("+")[0] for target in targets}
    counts = Counter(releases.values())
    paths = [each for each in targets if isinstance(each, Path) and counts[releases[each]] > 1]
    found = {target: str(target) if target in CHANNELS else None for target in targets}
    return found | dict(zip(paths, _short_names(paths), strict=True))


def _short_names(interpreters: Sequence[Path]) -> list[str]:
    """Records are published, so a name holds no more of the path than tells it apart."""
    paths = [path.expanduser().absolute() for path in interpreters]
    folders = [path.parents[1] if path.parent.name == "bin" else path for path in paths]
    for depth in (1, 2):
        names = ["/".join(folder.parts[-depth:]) for folder in folders]
        if len(set(names) - set(CHANNELS)) == len(names):
            return names
    return [f"{folder.name}-{number}" for number, folder in enumerate(folders, 1)]


def with_sbatch_flags(cluster: SlurmSettings, flags: Sequence[str]) -> SlurmSettings:
    """Each flag is NAME=VALUE or NAME, and wins over the settings for every job."""
    given: dict[str, str | int] = {}
    for flag in flags:
        name, equals, value = flag.removeprefix("--").partition("=")
        if not name or not flag.isprintable():
            raise UserError(f"--sbatch takes NAME=VALUE, such as partition=gpu, not {flag!r}")
        given[name.replace("_", "-")] = value if equals else True
    cards: dict[str, SbatchOptions] = {
        name: {**card, **given} for name, card in cluster.cards.items()
    }
    return dataclasses.replace(cluster, options={**cluster.options, **given}, cards=cards)


def _on_gpu(cell: Cell, card: str | None, cluster: SlurmSettings) -> Cell:
    """A job that asks for a GPU must not pass on the CPU, unless that is what was asked."""
    options = {**cluster.options, **cluster.cards.get(card or "", {})}
    device = cell.device or ("cuda" if asks_for_gpu(options) else None)
    return dataclasses.replace(cell, device=device, card=card)
