import dataclasses
from pathlib import Path
from urllib.parse import urldefrag, urlsplit
from urllib.request import url2pathname

import pytest
from playwright.sync_api import Error, expect

from ampsuite.diagnose.explain.explanation import explain
from ampsuite.results.records import schema as records
from ampsuite.results.records.schema import ScriptPair, Sweep, SweepFinding, pack_scripts

NO_CHECKS = "AssertionError: No inf checks were recorded for this optimizer."
PINV = "pinv: raises in backward: this matrix is not one that can be inverted (bf16)"
PHONE = {"width": 360, "height": 700}


def cases(page):
    return page.locator(".case:visible").evaluate_all("all => all.map(each => each.dataset.case)")


def pages_of(site):
    """All but sweep.html, which only leads on."""
    return [path for path in site.rglob("*.html") if path.name != "sweep.html"]


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def found(page, selector=""):
    page.wait_for_selector("#found > *")
    return texts(page, f"#found {selector}")


def test_the_first_screen_gives_the_answer(visit, sample):
    page = visit(sample, viewport={"width": 1280, "height": 720})
    assert texts(page, "h1 a") == [
        "1 unexpected result, 1 broken environment, 1 new sweep finding, a slowdown in torch "
        "2.10.0 and a suspected change in speed or memory in torch 2.10.0"
    ]
    assert page.locator("#by-release td.unexpected").first.bounding_box()["y"] < 720
    assert "10 results: 2 on a GPU, 4 on a CPU, 4 emulated" in texts(page, "#rest")[0]
    assert texts(page, "#attention a") == [
        *("torch 2.11.0 on the CPU", "An inner loop", PINV),
        *["torch 2.10.0 on the CPU"] * 2,
    ]
    assert "1.20 times the step time" in texts(page, "#attention")[0]
    assert texts(page, "#recent li a") == [PINV, "An inner loop"]
    assert "2.9.1 → 2.10.0 no longer fails A stale cast" in texts(page, "#releases")[0]


def test_the_matrix_reads_and_folds_without_javascript(visit, sample):
    page = visit(sample, "matrix.html", java_script_enabled=False)
    assert texts(page, "[data-case=cache] .summary td") == ["✕", "✓", "·", "·"]
    assert texts(page, "[data-case=meta-learning] .summary td")[:2] == ["\N{EN DASH}", "≠!"]
    assert page.locator("[data-case=cache] .summary td.emulated").count() == 1
    assert not page.locator("#filters").is_visible()
    assert page.locator(".result:visible").count() == 0
    page.locator("[data-case=clip] summary").press("Enter")
    assert texts(page, ".result:visible th") == ["norm-sgd", "norm-adam"]


def test_each_filter_narrows_the_matrix_and_survives_a_reload(visit, sample):
    page = visit(sample, "matrix.html")
    for name, value, expected in [
        ("family", "torch-bugs", ["cache"]),
        ("cause", "clip-before-unscale", ["clip"]),
        ("verdict", "absent", ["cache"]),
        ("verdict", "unexpected", ["meta-learning"]),
        ("device", "k80 (emulated)", ["k80"]),
    ]:
        page.select_option(f"[name={name}]", value)
        assert cases(page) == expected
        page.reload()
        assert cases(page) == expected
        page.click("[type=reset]")
        assert (page.inner_text("output"), urlsplit(page.url).query) == ("4 of 4 cases", "")
    page.check("[name=differs]")
    assert (cases(page), urlsplit(page.url).query) == (["cache"], "differs=1")


def test_filters_combine_over_the_columns_that_are_shown(visit, sample):
    page = visit(sample, "index.html?device=NVIDIA+A100&verdict=reproduced&unfold=1")
    page.wait_for_url("**/matrix.html?*")  # as links from before it had its own page do
    assert cases(page) == ["clip"]
    assert texts(page, "thead th + th:visible") == ["2.10NVIDIA A100"]
    page.locator(".case:visible").scroll_into_view_if_needed()
    assert page.locator("[data-case=clip] td:not([hidden])").count() == 3
    page.check("[name=differs]")
    assert page.locator("#nothing").is_visible()


def test_a_link_to_a_filter_that_is_not_there_shows_nothing(visit, sample):
    assert cases(visit(sample, "matrix.html?cause=<b>x")) == []


@pytest.mark.parametrize("width", [360, 1280])
def test_no_table_of_releases_scrolls_inside_the_page_or_clips_a_heading(visit, recorded, width):
    page = visit(recorded, viewport={"width": width, "height": 700})
    clipped = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"
    for address in ("matrix.html", "bugs.html", "gpus.html", "cases/fused-adam.html", "runs.html"):
        page.goto(f"{recorded.as_uri()}/{address}")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address
        assert page.locator(".matrix, .matrix thead th").evaluate_all(clipped) == [], address
    assert page.evaluate("document.documentElement.scrollHeight") < 3000


def test_headings_stay_in_view_as_the_page_scrolls(visit, sample):
    page = visit(sample, "matrix.html?unfold=1", viewport={"width": 360, "height": 160})
    page.locator("[data-case=cache] .result").evaluate("row => row.scrollIntoView()")
    assert page.locator("thead").first.bounding_box()["y"] == pytest.approx(0, abs=2)


def test_a_cell_leads_to_what_it_observed(visit, sample):
    page = visit(sample, "matrix.html")
    page.click("[data-case=clip] summary")
    page.locator("[data-case=clip] .result").last.locator("td").first.click()
    page.wait_for_url("**/cases/clip.html#*")
    assert page.locator("#result-norm-adam tr:has(:target)").is_visible()
    assert (
        "2.9.1 on the CPU ✕ fails, and the fix works emulated" in texts(page, "tr:has(:target)")[0]
    )
    assert texts(page, "pre ins") == ["unscale()"]
    assert page.locator("#result-norm-adam svg").count() == 4
    assert page.locator("#result-norm-adam svg.broken .skipped").count() == 2
    assert "ampsuite repro clip:norm-adam > broken.py" in texts(page, ".commands code")


def test_a_case_leads_with_its_symptom_cause_fix_and_script_on_a_phone(visit, sample):
    page = visit(sample, "cases/clip.html", viewport=PHONE)
    assert texts(page, ".lead dt") == ["Symptom", "Cause", "Fix", "Affects"]
    tops = [page.locator(s).first.bounding_box()["y"] for s in (".diff", ".script", ".matrix")]
    assert tops == sorted(tops)
    assert tops[0] < PHONE["height"]
    assert "pip install" in texts(page, "#install")[0]


@pytest.mark.parametrize(
    ("query", "command"),
    [
        ("old=2.9&new=v2.10", "2.9.1 2.10.0"),
        ("old=2.10@CPU&new=2.10@nvidia a100", "2.10.0@cpu '2.10.0@NVIDIA A100'"),
        ("old=2.10@K80&new=2.10.0", "2.10.0@k80 2.10.0@k80"),
    ],
)
def test_the_sides_are_spelt_as_on_the_command_line(visit, sample, query, command):
    page = visit(sample, f"compare.html?{query}")
    assert texts(page, ".verdict .command") == [f"ampsuite compare {command}"]


def test_the_two_sides_are_chosen_together(visit, sample):
    page = visit(sample, "compare.html?old=2.10.0&new=2.10.0")
    page.select_option("[name=new-on]", "NVIDIA A100")
    page.select_option("[name=old-on]", "cpu")
    assert texts(page, ".verdict .command") == ["ampsuite compare 2.10.0@cpu '2.10.0@NVIDIA A100'"]
    assert texts(page, ".sides tbody a") == ["A stale cast", "An inner loop"]
    page.select_option("[name=new-on]", "k80")
    assert "on both sides or on neither" in texts(page, "#answer")[0]
    page.select_option("[name=old]", "2.9.1")
    page.select_option("[name=old-on]", "k80")
    assert texts(page, "#answer") == ["These records hold no run of torch 2.9.1 on k80."]
    page.select_option("[name=new-on]", "")
    assert urlsplit(page.url).query == "old=2.9.1&new=2.10.0"


def go_back(page):
    try:
        page.evaluate("history.back()")
    except Error as error:  # the page may be gone before the call returns
        if "context was destroyed" not in error.message:
            raise


@pytest.mark.parametrize("over_http", [False, True])
def test_from_a_long_log_to_a_script_and_a_comparison(browser, sample, served, over_http):
    root, faults = served if over_http else sample.as_uri(), []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("response", lambda reply: reply.status >= 400 and faults.append(reply.url))
        page.goto(f"{root}/index.html")
        noise = "step 1000 of the run, loss INFO 0.25\n" * 15_000
        log = f"{noise}create_graph=True\n{NO_CHECKS}\n{noise}"
        page.focus("textarea")
        page.evaluate("text => navigator.clipboard.writeText(text)", log)
        page.keyboard.press("Control+V")
        expect(page.locator("#found small").first).to_have_text("graph-detached", timeout=60_000)
        assert len(page.input_value("textarea")) < 20_000
        assert len(texts(page, "#found > p b")) == len(explain(log).sightings)
        page.click("#found h3 a")
        page.wait_for_url("**/cases/meta-learning.html#scenario-a")
        for move in (lambda: go_back(page), page.reload):
            move()
            page.wait_for_selector("#found .cause")
            assert NO_CHECKS in page.input_value("textarea")

        page.press("#releases button", "Enter")
        page.wait_for_selector(".verdict")
        page.select_option("[name=old]", "2.9.1")
        page.select_option("[name=new]", "2.10.0")
        page.reload()
        page.wait_for_selector(".verdict")
        assert texts(page, ".verdict h2") == [
            "No: 5 changes block the move from torch 2.9.1 to 2.10.0."
        ]

        for address, script in (
            (
                "cases/clip.html",
                "# It fails: 1 < 2 & é\n\ndef train():\n    backward()\n    clip(1.0)\n",
            ),
            ("findings/eager-raises-pinv.html", "f()\n"),
        ):
            page.goto(f"{root}/{address}")
            page.locator(".script button").last.press("Enter")
            page.wait_for_selector("text=Copied")
            page.keyboard.press("Tab")
            with page.expect_download() as download:
                page.keyboard.press("Enter")
            assert download.value.path().read_text(encoding="utf-8") == script
            page.goto(f"{root}/index.html")
            page.press("textarea", "Control+V")
            assert page.input_value("textarea") == script
    assert faults == []


def test_gpu_and_throughput_pages_keep_gpus_profiles_and_cpus_apart(visit, sample):
    page = visit(sample, "gpus.html")
    assert texts(page, "#kernels tbody tr")[:2] == [
        "NVIDIA A100 Capability 8.0. Native: fp32, fp16. · ✓",
        "K80 Capability 3.7. Native: fp32. ? ✕",
    ]
    page.click("footer >> text=Throughput")
    page.wait_for_url("**/throughput.html")
    gpu, cpu = texts(page, ".machine")
    assert "100 ±5.0%" in gpu
    assert "2.50\N{MULTIPLICATION SIGN} fp32" in gpu
    assert ("tell nothing about a GPU" in gpu, "tell nothing about a GPU" in cpu) == (False, True)
    assert texts(page, ".nights figcaption") == ["Samples a second", "Ratio to fp32"]
    assert page.locator(".nights circle").count() == 1
    assert ("an earlier run" in gpu, "an earlier run" in cpu) == (True, False)
    assert texts(page, "#paired td") == ["slower", "1.200", "1.100 to 1.300"]


def test_every_page_fits_a_phone_and_every_link_lands(visit, sample):
    page = visit(sample, viewport=PHONE, color_scheme="dark")
    anchors, links = {path: [] for path in sample.rglob("*.csv")}, set()
    for path in pages_of(sample):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], path.name
        anchors[path] = page.locator("[id]").evaluate_all("all => all.map(each => each.id)")
        assert len(set(anchors[path])) == len(anchors[path]), path.name
        links.update(page.evaluate("[...document.links].map(link => link.href)"))
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 20, 23)"
    for link in (each for each in links if not each.startswith(("https:", "data:"))):
        assert urldefrag(link).fragment in ["", *anchors[Path(url2pathname(urlsplit(link).path))]]


MARKUP = '../../`</script></title><x-marker a="\'">`"\'><x-marker>{{7*7}}'


def marked(kind, **fields):
    """An instance whose every text field holds markup."""
    texts = {f.name: MARKUP for f in dataclasses.fields(kind) if f.type in (str, str | None)}
    return kind(**texts | fields)


def test_text_from_records_stays_text(visit, make, tmp_path):
    both = {MARKUP: MARKUP}
    gpu = marked(records.Gpu, native=[MARKUP])
    environment = marked(records.Environment, gpu=gpu, arch_flags=[MARKUP])
    curves = {MARKUP: records.Curve([1.0])}
    result = marked(
        records.Result,
        verdict="changed",
        ok=False,
        evidence="gpu",
        notes=both,
        facts=both,
        curves=curves,
    )
    text = marked(
        records.CaseText,
        scripts=pack_scripts({MARKUP: ScriptPair(MARKUP, f"\n\n{MARKUP}")}),
        sources=[MARKUP, "javascript:alert(1)", "https://example.org/'onclick='x"],
        scenarios={MARKUP: marked(records.ScenarioText, fixed=f"# {MARKUP}")},
    )
    speed = marked(records.Throughput, samples_per_s=1.0)
    paired = records.Comparison(environment, [marked(records.Ratio, verdict="slower")])
    run = marked(records.Record, environment=environment, results=[result], cases={MARKUP: text})
    finding = marked(SweepFinding, known=False, also=[MARKUP])
    swept = marked(Sweep, modes=[MARKUP], findings=[finding], problems=[MARKUP], uncovered=[MARKUP])
    site = make.site(
        tmp_path,
        dataclasses.replace(run, throughput=[speed], sweep=swept),
        dataclasses.replace(run, results=[], comparison=paired),
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs", "site"]
    page = visit(site)
    page.fill("textarea", "marker")
    assert any("<x-marker>{{7*7}}" in text for text in found(page, "h3 a"))
    assert page.locator("x-marker").count() == 0
    for path in pages_of(site):
        page.goto(path.as_uri())
        assert page.locator("x-marker, [onclick], [href^=javascript]").count() == 0, path.name
        assert "<x-marker>{{7*7}}" in page.locator("main").text_content() or path.stem == "bugs"
