"""Columns in groups, and in words."""

import itertools
from collections import defaultdict
from collections.abc import Collection

from ampsuite.results.history.timeline import Timeline
from ampsuite.results.site.addresses import slug


def anchor(column: Timeline) -> str:
    return slug(f"{column.label}-{column.hardware}")


def trouble(column: Timeline) -> str:
    """Why the column gives no full answer; empty if it does."""
    sentences = (str(problem).rstrip(".") for problem in column.problems)
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in sentences)


def by_hardware(columns: list[Timeline]) -> dict[str, list[Timeline]]:
    groups: dict[str, list[Timeline]] = defaultdict(list)
    for column in columns:
        groups[column.hardware].append(column)
    return groups


def describe(chosen: Collection[Timeline], columns: list[Timeline]) -> str:
    """Some of the columns in few words: "1.13.1 to 2.10.0, 2.12.1 on cpu"."""
    places: dict[str, list[str]] = defaultdict(list)
    for hardware, group in by_hardware(columns).items():
        labels = [column.label for column in group]
        if inside := spans({column.label for column in group if column in chosen}, labels):
            places[inside].append(hardware)
    return "; ".join(f"{inside} on {', '.join(names)}" for inside, names in places.items())


def spans(chosen: Collection[str], labels: list[str]) -> str:
    found = []
    for inside, group in itertools.groupby(labels, key=chosen.__contains__):
        run = list(group)
        if inside:
            found += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return ", ".join(found)
