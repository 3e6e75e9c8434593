"""The report's comparisons against the command's."""

import itertools
import json
import re
from pathlib import Path

import pytest

from ampsuite.results.gate import render
from ampsuite.results.gate.accepted import Accepted, apply_accepted, save_accepted
from ampsuite.results.gate.compare import compare_sides
from ampsuite.results.gate.decision import Gate
from ampsuite.results.records.schema import Environment, Gpu, Record, Result
from ampsuite.results.site.build import build_report

WORKS = {"a": "absent", "b": "reproduced", "c": {"verdict": "absent", "facts": {"mm": "fp16"}}}


def profile(torch, gpu, verdict, day=1):
    result = Result("k", "k", verdict, True, "emulated", notes={"gpu": gpu})
    where = Environment(torch, gpu, gpu=Gpu(gpu.upper(), emulated=True))
    return Record(where, [result], started=f"2026-01-0{day}T00:00:00Z")


@pytest.fixture
def stored(record, save):
    moved = {"verdict": "absent", "facts": {"mm": "fp32"}}
    save(
        "reports",
        record(WORKS),
        record(WORKS | {"a": "reproduced", "b": "absent", "c": moved}, "2.5.1"),
        record(WORKS | {"a": "regressed"}, "2.5.1", gpu="A100", runner="east"),
        record(WORKS, "2.6.0", partial=True),
        *(profile(torch, "t4", "absent") for torch in ("2.4.1", "2.5.1", "2.6.0")),
        profile("2.4.1", "v100", "absent"),
        profile("2.5.1", "v100", "reproduced"),
        profile("2.6.0", "v100", "absent"),
        profile("2.6.0", "v100", "unsupported", day=2),
        profile("2.6.0", "k80", "unsupported"),
    )


@pytest.mark.parametrize("accepted", [[], [Accepted("k", "regressed", "No V100.", torch="2.5.1")]])
def test_the_site_holds_what_compare_says_of_every_pair(stored, accepted):
    save_accepted(Path("ok.json"), accepted)
    build_report([Path("reports")], Path("site"), Path("ok.json"))
    data = json.loads(re.search(r"= (.*);", Path("site/assets/compare-data.js").read_text())[1])
    compared = 0
    for table in (data["releases"], data["environments"]):
        for (i, old), (j, new) in itertools.product(enumerate(table["sides"]), repeat=2):
            if (number := table["views"][i][j]) is None:
                continue
            view, compared = data["views"][number], compared + 1
            columns, _ = compare_sides(old["name"], new["name"], Path("reports"))
            gate = Gate(*apply_accepted(columns, accepted))
            said = [line.format(old=old["version"], new=new["version"]) for line in view["answer"]]
            assert said == render.answer(gate), (old, new)
            assert [
                (
                    title,
                    heading,
                    [data["rows"][n][:3] for _, ns in parts for n in ns],
                )
                for title, sections in view["groups"]
                for heading, parts in sections
            ] == [
                (title, heading, [[change.id, change.old, change.new] for _, change in entries])
                for title, sections in render.groups(gate)
                for heading, entries in sections
            ]
    assert len(data["views"]) < compared == 3**2 + 4**2 + 7**2


def test_a_side_may_name_its_hardware(stored, compare):
    status, output, _ = compare("2.5@t4 2.5@V100")
    assert (status, "k: absent -> reproduced" in output, "on cpu" in output) == (1, True, False)
    status, _, errors = compare("2.4.1@a100 2.5.1")
    assert (status, "no run on 'a100'; it ran on cpu, t4, v100" in errors) == (2, True)
