"""How the site names verdicts, hardware and ranges of releases."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from ampsuite.common.text import listed
from ampsuite.results.history.merge import by_hardware
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import Result
from ampsuite.results.table.model import STATUSES

# A glyph says whether the failure occurs, and "!" that this was not expected.
GLYPHS = {
    "regressed": "✕!",
    "fix-broken": "↯!",
    "changed": "≠!",
    "error": "?!",
    "vanished": "✓!",
    "reproduced": "✕",
    "absent": "✓",
    "unsupported": "\N{EN DASH}",
    "not-run": "·",
}
# The main table's statuses that a single result can have, most serious first.
STATES = {name: status for name, status in STATUSES.items() if name in GLYPHS}
SEVERITY = {name: place for place, name in enumerate(STATES)}

_ACRONYMS = re.compile(r"\b(?:amp|cpu|cuda|ddp|ema|fsdp2?|gpu|lstm|sgd)\b")


def is_unexpected(result: Result) -> bool:
    return not result.ok or STATES[result.verdict].unexpected


def as_title(name: str) -> str:
    """A scenario's or a family's name as a heading: "ddp-model-rebuilt" is "DDP model rebuilt"."""
    words = _ACRONYMS.sub(lambda word: word[0].upper(), re.sub(r"[-_]", " ", name))
    return words if re.match(r"fp\d|bf\d", words) else words[:1].upper() + words[1:]


def hardware_title(timeline: Timeline) -> str:
    """Says nothing of emulation, which the caller adds."""
    if timeline.is_profile:
        return timeline.environment.device.upper() if timeline.is_gpu_profile else "CUDA"
    return re.sub(r"^cpu\b", "CPU", timeline.hardware)


def places(timelines: Iterable[Timeline]) -> str:
    """Their hardware, such as "the CPU and emulated T4, A100"."""
    real, emulated = (
        {hardware_title(t): None for t in timelines if t.is_profile is flag}
        for flag in (False, True)
    )
    names = [re.sub(r"^CPU\b", "the CPU", name) for name in real]
    return listed(names + [f"emulated {', '.join(emulated)}"] * bool(emulated))


def environment_title(timeline: Timeline) -> str:
    return f"torch {timeline.label} on {places([timeline])}"


def trouble(timeline: Timeline) -> str:
    """Why the environment gives no full answer; empty if it does."""
    sentences = (str(problem).rstrip(".") for problem in timeline.problems)
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in sentences)


def describe(chosen: Collection[Timeline], timelines: Sequence[Timeline]) -> str:
    """Some of the environments in few words: "1.13.1 to 2.10.0, 2.12.1 on the CPU"."""
    alike: dict[str, list[Timeline]] = defaultdict(list)
    for group in by_hardware(timelines).values():
        if labels := {timeline.label for timeline in group if timeline in chosen}:
            alike[spans(labels, [timeline.label for timeline in group])].append(group[0])
    return "; ".join(f"{releases} on {places(group)}" for releases, group in alike.items())


def spans(chosen: Collection[str], labels: Iterable[str]) -> str:
    """The chosen labels, with each run of three or more as "first to last"."""
    found = []
    for inside, group in itertools.groupby(labels, key=chosen.__contains__):
        run = list(group)
        if inside:
            found += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return ", ".join(found)


def release_of(build: str) -> str:
    return build.partition("+")[0]


def short_labels(labels: Iterable[str]) -> dict[str, str]:
    """For narrow columns: "2.16.0" is "2.16", unless another patch of it is shown too."""
    minors = {label: re.sub(r"^(\d+\.\d+)\.\d+$", r"\1", label) for label in labels}
    counts = Counter(minors.values())
    return {label: minor if counts[minor] == 1 else label for label, minor in minors.items()}
