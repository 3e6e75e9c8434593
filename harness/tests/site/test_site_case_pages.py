"""What a case's page tells its reader: the fix, and who is affected."""

import html
import re

import pytest

from ampsuite.causes import CAUSES
from ampsuite.results.records.schema import CaseText, Gpu, ScenarioText, ScriptPair, pack_scripts
from ampsuite.results.site.cases import build_scenarios

RELEASES = ("2.4.1", "2.5.1", "2.6.0")
VERDICTS = {"X": "reproduced", ".": "absent", "-": "unsupported"}
ANY_GPU = "This is a mistake in the loop, so the GPU should not matter; no real GPU was tested."


def scenario_of(make, *runs):
    (scenario,) = build_scenarios(make.cases(*runs)["a"], make.timelines(*runs))
    return scenario


def runs_of(make, fp16, bf16="", gpu=""):
    """A run for each letter of the patterns."""

    def result(precision, letter):
        fields = {"cause": "double-step", "precision": precision, "message": "needs more"}
        return make.result(f"a[s-{precision}]", VERDICTS[letter], "gpu" if gpu else "cpu", **fields)

    on = {"device": "cuda", "gpu": Gpu(gpu)} if gpu else None
    return [
        make.run(
            torch,
            make.result("other", "absent"),
            result("fp16", fp16[n]),
            *[result("bf16", each) for each in bf16[n : n + 1]],
            on=on,
        )
        for n, torch in enumerate(RELEASES[: len(fp16)])
    ]


def words_of(path):
    return html.unescape(re.sub(r"<[^>]*>", "", path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("fp16", "bf16", "expected"),
    [
        ("XXX", "", "Every release that was tested, 2.4.1 to 2.6.0."),
        ("X", "", "torch 2.4.1, the only release that was tested."),
        ("X..", "", "torch 2.4.1; fixed in 2.5.1."),
        ("..X", "", "torch 2.6.0. It does not happen on 2.4.1, 2.5.1."),
        ("X--", "", "torch 2.4.1. Later releases could not run it: needs more."),
        # That bf16 works where fp16 could not run does not make the release a good one.
        ("-XX", "...", "Every release that was tested, 2.5.1, 2.6.0. It does not happen in bf16."),
    ],
)
def test_one_sentence_says_which_releases_are_affected(make, fp16, bf16, expected):
    assert scenario_of(make, *runs_of(make, fp16, bf16)).affects == f"{expected} {ANY_GPU}"


def test_real_gpus_are_named_and_nothing_is_claimed_of_others(make):
    runs = *runs_of(make, "X", gpu="Tesla T4"), *runs_of(make, ".", gpu="NVIDIA A100")
    assert scenario_of(make, *runs).affects.endswith(
        " It happens on Tesla T4, and not on NVIDIA A100."
    )


def test_the_fix_and_the_script_are_the_newest_records_and_else_the_causes(make):
    def ran(torch, day, fix):
        scripts = pack_scripts({"a[s]": ScriptPair(f"# day {day}", "")})
        case = CaseText(
            scenarios={"s": ScenarioText(cause="double-step", fix=fix)}, scripts=scripts
        )
        return make.run(torch, make.result("a[s]"), day=day, cases={"a": case})

    old = ran("2.6.0", 1, "")
    assert scenario_of(make, old).fix == CAUSES["double-step"].fix
    scenario = scenario_of(make, old, ran("2.4.1", 2, "Step once."))
    assert (scenario.fix, scenario.scripts.broken) == ("Step once.", "# day 2")


def test_a_gpu_that_torch_refuses_is_never_said_to_have_trained(recorded):
    assert "steps applied" not in words_of(recorded / "cases" / "gpu-unsupported.html")
    compared = (recorded / "assets" / "compare-data.js").read_text(encoding="utf-8")
    assert not re.search(r"refuses the GPU: loss", compared)
    assert "refuses the GPU" in compared


def test_the_causes_show_real_messages_and_each_has_an_example(recorded):
    page = (recorded / "causes.html").read_text(encoding="utf-8")
    assert page.count("<dt>Examples</dt>") == len(CAUSES)
    assert "AssertionError: No inf checks were recorded for this optimizer." in page
    assert "&lt;amp&gt;" not in page


def test_the_front_page_stays_under_300_kb(recorded):
    page = (recorded / "index.html").read_text(encoding="utf-8")
    loaded = re.findall(r'(?:src|rel="stylesheet" href)="([^"]+)"', page)
    assert sum((recorded / name).stat().st_size for name in ("index.html", *loaded)) < 300_000
