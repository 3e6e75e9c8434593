import json
from pathlib import Path

import pytest

HOSTILE = "<img src=x> `[a](b)` \\| @all\n\x1b[2J\x1b]0;x\x07"
WORKS, BREAKS = {"a": "absent", "b": "absent"}, {"a": "reproduced", "b": "absent"}


@pytest.fixture(autouse=True)
def two_sides(record, save, in_an_empty_project):
    save("old", record({"a": "absent"}))
    save("new", record({"a": {"verdict": "regressed", "message": HOSTILE}}))


def test_text(compare):
    status, output, _ = compare("old old")
    assert (status, output.splitlines()[-1]) == (0, "No findings in 1 environment")
    status, output, _ = compare("old new")
    assert (status, "a: absent -> regressed" in output, "\x1b" in output) == (1, True, False)


def test_markdown_keeps_a_message_inside_one_code_span(compare):
    output = compare("old new --format markdown")[1]
    assert "| `<img src=x> '[a](b)' \\| @all \\x1b]0;x\\x07` |\n" in output


def test_json(compare):
    data = json.loads(compare("old new --json")[1])
    assert (data["findings"], data["changes"][0]["kind"], data["answer"]) == (1, "regressed", "no")


def test_a_failure_on_both_sides_is_no_finding_and_is_told_first(compare):
    status, output, _ = compare("new new")
    assert (status, output.splitlines()[1][:15]) == (0, "Not all is well")


def test_releases_are_looked_up(compare, record, save):
    save("reports", record(BREAKS, "2.10.0+cu128"), record(WORKS, "2.11.0+cu130"))
    status, output, _ = compare("2.10 2.11.0")
    assert (status, "reproduced -> absent (known for these releases)" in output) == (1, True)
    assert "holds no run of torch 2.9.1" in compare("2.9.1 2.11.0")[2]


@pytest.mark.parametrize("name", ["2.5.0a0+872d972e41.nv24.08", "2.5.0a0"])
def test_a_vendors_build_is_looked_up(compare, record, save, name):
    save("reports", record(WORKS), record(BREAKS, "2.5.0a0+872d972e41.nv24.08"))
    assert compare(f"2.4.1 {name}")[0] == 1


@pytest.mark.parametrize(
    ("folder", "results", "fields"),
    [
        ("reports", {"b": "absent"}, {"partial": True}),
        ("reports/recorded", {"b": "absent"}, {"partial": True}),
        ("reports/recorded", {"b": "absent"}, {"selection": "-k b"}),
        ("reports", {"b": "absent"}, {}),
        ("reports", {"a": "unsupported", "b": "absent"}, {}),
        ("reports", {}, {"partial": True}),
    ],
)
def test_a_later_lesser_run_of_the_old_release_hides_nothing(
    compare, record, save, folder, results, fields
):
    save(folder, record(WORKS), record(BREAKS, "2.5.1"))
    save("reports", record(results, **fields))
    status, output, _ = compare("2.4.1 2.5.1")
    assert (status, "a: absent -> reproduced" in output) == (1, True)


@pytest.mark.parametrize(
    ("results", "fields"), [({"b": "absent"}, {"partial": True}), ({"environment": "error"}, {})]
)
def test_an_old_release_that_never_ran_in_full_gives_no_answer(
    compare, record, save, results, fields
):
    save("reports", record(results, **fields), record(BREAKS, "2.5.1"))
    status, output, _ = compare("2.4.1 2.5.1")
    assert (status, output[:9]) == (1, "No answer")


@pytest.mark.parametrize(
    ("old", "new", "answer"),
    [
        (WORKS, None, "No answer"),
        (None, BREAKS, "No answer"),  # the failure may be new
        (None, WORKS, "Yes, in the part"),
        (None, None, "Yes, in the part"),
    ],
)
def test_a_narrowed_side(compare, record, save, old, new, answer):
    for results, torch in ((old, "2.4.1"), (new, "2.5.1")):
        save("reports", record(results or {"b": "absent"}, torch, selection="-k b" * (not results)))
    status, output, _ = compare("2.4.1 2.5.1 --fail-on regressed")
    assert (status, output[: len(answer)], "`-k b`" in output) == (answer[0] == "N", answer, True)


def test_the_users_runs_win_and_are_named(compare, record, save, front_page):
    (own,) = save("reports", record({"a": "regressed", "b": "absent"}, "2.5.1"))
    old, newer = save("reports/recorded", record(WORKS), record(WORKS, "2.5.1"))
    status, output, _ = compare("2.4.1 2.5.1")
    assert (status, own.name in output, newer.name in output) == (1, True, False)
    assert f"{old.name} (shipped with ampsuite)" in output
    assert not front_page("reports")[0]


@pytest.mark.parametrize("own_old", [True, False])
def test_cpu_builds_are_compared_beside_the_shipped_cuda_ones(compare, record, save, own_old):
    for torch, results in (("2.4.1+cu121", WORKS), ("2.5.1+cu124", BREAKS)):
        save("reports/recorded", record(results, torch), record(results, torch, "v100"))
    save("reports", *[record(WORKS, "2.4.1+cpu")] * own_old, record(WORKS, "2.5.1+cpu"))
    data = json.loads(compare("2.4.1 2.5.1 --json")[1])
    old = "2.4.1+cpu" if own_old else "2.4.1+cu121"
    assert f"torch {old} -> 2.5.1+cpu on cpu" in data["columns"]
    assert data["findings"] == 0


def test_a_case_that_both_releases_have_dropped_does_not_block_the_move(compare, record, save):
    for results in (WORKS, {"b": "absent"}):
        save("reports", record(results), record(results, "2.5.1"))
    assert compare("2.4.1 2.5.1")[0] == 0


def test_with_no_sides_the_settings_give_them(compare, record, save):
    status, _, errors = compare()
    assert (status, "[tool.ampsuite]" in errors) == (2, True)
    Path("pyproject.toml").write_text('[tool.ampsuite]\nreleases = ["2.4", "2.5.1"]\naccept = "ok"')
    save("reports", record(WORKS), record(BREAKS, "2.5.1"))
    assert compare()[1].startswith("No: 1 change blocks the move from torch 2.4.1 to 2.5.1.")
    compare("--write-accepted ok")
    assert compare()[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_again_reads_the_same(compare, encoding):
    expected = compare("old new")
    (file,) = Path("new/runs").iterdir()
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert compare("old new") == expected


def test_a_bad_file_is_named_and_the_rest_is_compared(compare):
    Path("new/cut.json").write_text('{"schema": 1,')
    status, output, errors = compare("old new")
    assert (status, "Regressed" in output, "cut.json: truncated" in errors) == (2, True, True)
    assert compare("new new")[1].startswith("No answer")
    assert compare("old nowhere") == (2, "", "ampsuite: nowhere: no such file or folder\n")
