import itertools
import re
from dataclasses import replace

from ampsuite.results.history.merge import History
from ampsuite.results.history.throughput import speed_series
from ampsuite.results.records.schema import (
    CaseText,
    Environment,
    Gpu,
    Raised,
    ScenarioText,
    Throughput,
    environment_error,
)
from ampsuite.results.site import overview
from ampsuite.results.site.cases import build_scenarios
from ampsuite.results.site.gpus import build_gpu_support
from ampsuite.results.site.grid import build_grids
from ampsuite.results.site.overview import build_overview
from ampsuite.results.site.throughput import build_tables
from ampsuite.results.site.wording import trouble


def verdicts(timeline):
    return {name: result.verdict for name, result in timeline.results.items()}


def tables_of(records):
    return build_tables(speed_series(History(records).timelines()))


def broken_on(day, torch="2.4.1", device="cpu"):
    record = environment_error(Environment(torch, device), "no wheel")
    return replace(record, started=f"2026-03-{day:02}T02:00:00Z")


def test_releases_are_in_version_order_and_builds_apart(make):
    versions = ("2.10.0", "2.9.1+cu126", "2.9.1+cpu", "1.13.1")
    timelines = make.timelines(*(make.run(torch, make.result("a")) for torch in versions))
    assert [c.label for c in timelines] == ["1.13.1", "2.9.1+cpu", "2.9.1+cu126", "2.10.0"]


def test_narrowed_and_partial_runs_lie_over_the_last_complete_one_in_any_order(make):
    runs = [
        make.run("2.4.1", make.result("gone")),
        make.run("2.4.1", *map(make.result, "abc"), day=2),
        make.run("2.4.1", make.result("a", "vanished"), day=3, selection="-k a"),
        make.run("2.4.1", make.result("b", "error"), day=4, partial=True),
    ]
    for order in itertools.permutations(runs):
        (timeline,) = make.timelines(*order)
        assert verdicts(timeline) == {"a": "vanished", "b": "error", "c": "reproduced"}
        assert [item.first.id for item in overview.since_last_run([timeline])] == ["b"]
        assert trouble(timeline) == "The run was cut short."


def test_times_are_compared_across_zones(make):
    early = replace(make.run("2.4.1", make.result("a")), started="2026-03-01T09:00:00+08:00")
    (timeline,) = make.timelines(make.run("2.4.1", make.result("a", "vanished")), early)
    assert verdicts(timeline) == {"a": "vanished"}


def test_a_broken_night_is_flagged_and_hides_no_regression(make):
    good = make.run("2.4.1+cu121", make.result("a", "absent"))
    (timeline,) = make.timelines(good, broken_on(2))
    assert "no wheel" in trouble(timeline)
    assert overview.since_last_run([timeline]) == []

    bad = make.run("2.4.1+cu121", make.result("a", "regressed"), day=4)
    (timeline,) = make.timelines(good, broken_on(2), broken_on(3), bad)
    assert trouble(timeline) == ""
    assert [item.first.kind for item in overview.since_last_run([timeline])] == ["regressed"]


def test_a_cuda_failure_that_named_no_gpu_goes_once_a_gpu_has_run(make):
    gpu = make.run("2.4.1", make.result("a"), day=2, on={"device": "cuda", "gpu": Gpu("T4")})
    assert [c.hardware for c in make.timelines(broken_on(1, device="cuda"), gpu)] == ["T4"]
    assert len(make.timelines(broken_on(3, device="cuda"), gpu)) == 2


def test_a_channel_is_one_timeline_whose_version_moves(make):
    on = {"channel": "nightly"}
    (timeline,) = make.timelines(
        make.run("2.17.0.dev1", make.result("a"), make.result("b"), on=on),
        make.run("2.17.0.dev2", make.result("a", "vanished"), on=on, day=2, selection="-k a"),
    )
    assert verdicts(timeline) == {"a": "vanished", "b": "reproduced"}
    assert [item.first.kind for item in overview.since_last_run([timeline])] == ["vanished"]


def test_a_timeline_that_sat_out_the_last_night_is_named(make):
    runs = make.run("2.4.1", make.result("a")), make.run("2.5.1", make.result("a"), day=2)
    history = History(runs)
    assert overview.left_behind(history.timelines(), history.is_earlier()) == "2.4.1 on the CPU"


def test_a_release_with_no_answer_widens_the_step(make):
    timelines = make.timelines(
        make.run("2.3.1", make.result("a"), make.result("b")),
        make.run("2.4.1", make.result("a", "error"), make.result("b")),
        broken_on(1, "2.5.1"),
        make.run("2.6.0", make.result("a", "absent"), make.result("b")),
    )
    (step,) = overview.between_releases(timelines, overview.along_releases(timelines))
    assert (step.old, step.new) == ("2.3.1", "2.6.0")
    assert [(item.first.id, item.words) for item in step.items] == [("a", "no longer fails")]


def test_a_case_of_which_only_the_control_ran_gets_no_tick(make):
    run = make.run(
        "2.3.1", make.result("a[control]", "absent"), make.result("a[b]", "unsupported", cause="x")
    )
    (grid,) = build_grids(make.timelines(run), make.cases(run))
    assert 'class="unsupported"' in grid.cases["a"].cells


def test_what_changes_is_what_compare_finds(make):
    def ran(torch, fact, **failure):
        return make.run(
            torch,
            make.result("mistake[a]"),
            make.result("policy[a]", "absent", facts={"mm": fact}),
            make.result("hidden[a]", cause="x", message="m", expected=str(failure), **failure),
        )

    runs = (
        ran("2.9.1", "fp16", symptom="nothing moves"),
        ran("2.10.0", "fp32", symptom="nothing moves"),
        ran("2.11.0", "fp32", raised=Raised("AssertionError", "No checks")),
    )
    timelines, cases = make.timelines(*runs), make.cases(*runs)
    grids = build_grids(timelines, cases, overview.along_releases(timelines))
    marked = [case for case, group in grids[0].cases.items() if " step" in group.rows[0].cells]
    assert marked == ["hidden", "policy"]
    (scenario,) = build_scenarios(cases["hidden"], timelines)
    assert [when for _, when in scenario.symptoms] == ["On torch 2.9.1, 2.10.0", "On torch 2.11.0"]


def test_a_variant_that_is_fixed_is_not_said_to_fail_and_lends_no_script(make):
    runs = [
        make.run(torch, make.result("a[s-x]", x, message="m"), make.result("a[s-y]", message="m"))
        for torch, x in (("2.5.1", "reproduced"), ("2.6.0", "absent"))
    ]
    (scenario,) = build_scenarios(make.cases(*runs)["a"], make.timelines(*runs))
    assert scenario.script_of == "a[s-y]"
    assert scenario.affects.startswith("Every release that was tested, 2.5.1, 2.6.0.")


def test_a_failure_comes_before_a_control_and_an_empty_note_is_not_shown(make, tmp_path):
    notes = {"complaint (broken)": "too old", "complaint (fixed)": "None"}
    message = "refused: loss 1, complaint too old; fixed: loss 1, complaint None"
    failing = make.result("a[b]", cause="x", symptom="refused", message=message, notes=notes)
    site = make.site(tmp_path, make.run("2.4.1", make.result("a[control]", "absent"), failing))
    page = (site / "cases/a.html").read_text(encoding="utf-8")
    assert page.index("scenario-b") < page.index("scenario-control")
    assert ("too old" in page, "None" in page) == (True, False)


def test_what_did_not_run_is_no_evidence(make):
    runs = (
        make.run("2.4.1", make.result("a", "unsupported", "gpu"), make.result("b")),
        broken_on(1, "2.5.1", "cuda"),
    )
    found = build_overview(make.timelines(*runs))
    assert (found.evidence, found.unsupported, found.unexpected) == ({"cpu": 1}, 1, [])


def test_a_run_of_older_code_is_marked_and_commands_are_quoted(make):
    def ran(torch, code, day):
        cases = {"a": CaseText(scenarios={"s": ScenarioText(fixed=code)})}
        return make.run(torch, make.result("a[s-$(x)]"), day=day, cases=cases)

    runs = ran("2.4.1", "new", 2), ran("2.5.1", "old", 1)
    (scenario,) = build_scenarios(make.cases(*runs)["a"], make.timelines(*runs))
    (variant,) = scenario.variants
    assert scenario.text.fixed == "new"
    assert [seen.other_code for seen in variant.observations] == [False, True]
    assert all(re.search(r" 'a[\[:]s-\$\(x\)]?'", command) for _, command in variant.commands)


def test_an_own_case_has_its_folder_in_each_command_and_its_cause_is_listed(make, tmp_path):
    cases = {"ranker": CaseText("It trains", "ours", folder="amp cases")}
    run = make.run("2.4.1", make.result("ranker[a]", cause="stale-embedding"), cases=cases)
    (scenario,) = build_scenarios(make.cases(run)["ranker"], make.timelines(run))
    assert all("'--cases=amp cases'" in command for _, command in scenario.variants[0].commands)
    assert 'id="stale-embedding"' in (make.site(tmp_path, run) / "causes.html").read_text()


def test_only_like_figures_share_a_table_and_a_speed_up_is_within_one_run(make):
    def timed(day, cpu, batch=8, **rates):
        figures = [Throughput("a", name, rate, batch=batch) for name, rate in rates.items()]
        return make.run("2.4.1", day=day, on={"cpu": cpu}, throughput=figures)

    tables = tables_of(
        [
            timed(1, "Xeon", fp32=100, fp16=50, bf16=300),
            timed(2, "Xeon", fp16=60),
            timed(3, "Xeon", batch=64, fp32=900),
            timed(4, "EPYC", fp32=700),
        ]
    )
    assert {machine.name: len(found) for machine, found in tables.items()} == {"EPYC": 1, "Xeon": 2}
    (row,) = tables[True, "Xeon"][0].rows.values()
    assert (row["bf16"].latest.speed_up, row["fp16"].latest.speed_up) == (3, None)
    assert [reading.rate for reading in row["fp16"].readings] == [50, 60]


def test_cudas_rules_get_a_matrix_of_their_own_and_are_no_gpu(make):
    on = {"device": "cuda-rules", "gpu": Gpu("Emulated CUDA device", emulated=True)}
    runs = make.run("2.4.1", make.result("a")), make.run("2.4.1", make.result("a"), on=on)
    timelines = make.timelines(*runs)
    grids = build_grids(timelines, make.cases(*runs))
    assert [grid.timelines for grid in grids] == [[each] for each in timelines]
    assert on["gpu"].name not in [row.models[0] for row in build_gpu_support(timelines).rows]


def test_a_profile_never_shows_throughput(make):
    on = {"device": "t4", "gpu": Gpu("Tesla T4", emulated=True)}
    assert not tables_of([make.run("2.4.1", on=on, throughput=[Throughput("a", "fp32", 1)])])


def test_figures_of_another_size_or_other_switches_are_kept_apart(make):
    settings = [("small", {}), ("large", {}), ("large", {"tf32": True}), ("large", {"tf32": True})]
    figures = [Throughput("a", "fp32", 1, size=size, switches=on) for size, on in settings]
    (tables,) = tables_of([make.run("2.4.1", throughput=[each]) for each in figures]).values()
    assert [len(row["fp32"].readings) for table in tables for row in table.rows.values()] == [
        1,
        2,
        1,
    ]


def test_kernels_come_from_the_wheel_and_a_cpu_build_does_not_know(make):
    timelines = make.timelines(
        make.run("2.8.0+cu128", make.result("a"), on={"arch_flags": ["sm_70", "sm_86"]}),
        make.run("2.9.1+cpu", make.result("a")),
    )
    gpus = {row.models[0]: list(row.kernels.values()) for row in build_gpu_support(timelines).rows}
    assert (gpus["K80"], gpus["L4"]) == ([False, None], [True, None])
