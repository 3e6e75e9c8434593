import dataclasses
import json
from pathlib import Path
from urllib.parse import urldefrag, urlsplit
from urllib.request import url2pathname

import pytest
from playwright.sync_api import Error, expect

from ampsuite.causes.matcher import CLUES, SYMPTOMS
from ampsuite.diagnose.explain.explanation import explain
from ampsuite.results.records import schema as records
from ampsuite.results.records.schema import ScriptPair, Sweep, SweepFinding, pack_scripts

NO_CHECKS = "AssertionError: No inf checks were recorded for this optimizer."
PHONE = {"width": 360, "height": 700}


def cases(page):
    return page.locator(".case:visible").evaluate_all("all => all.map(each => each.dataset.case)")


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
        *("2.11.0 on cpu", "meta-learning", "eager-raises-pinv"),
        *["2.10.0 on cpu"] * 2,
    ]
    assert "1.20 times the step time" in texts(page, "#attention")[0]
    assert texts(page, "#recent li a") == ["eager-raises-pinv", "meta-learning"]
    assert "2.9.1 → 2.10.0 no longer fails cache" in texts(page, "#releases")[0]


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
        assert (len(cases(page)), urlsplit(page.url).query) == (4, "")
    page.check("[name=differs]")
    assert (cases(page), urlsplit(page.url).query) == (["cache"], "differs=1")


def test_filters_combine_over_the_columns_that_are_shown(visit, sample):
    page = visit(sample, "index.html?device=NVIDIA+A100&verdict=reproduced&unfold=1")
    page.wait_for_url("**/matrix.html?*")  # as links from before it had its own page do
    assert cases(page) == ["clip"]
    assert texts(page, ".releases th + th:visible") == ["2.10.0"]
    page.locator(".case:visible").scroll_into_view_if_needed()
    assert page.locator("[data-case=clip] td:not([hidden])").count() == 3
    page.check("[name=differs]")
    assert page.locator("#nothing").is_visible()


def test_a_link_to_a_filter_that_is_not_there_shows_nothing(visit, sample):
    assert cases(visit(sample, "matrix.html?cause=<b>x")) == []


def test_headings_stay_in_view_as_the_matrix_scrolls(visit, sample):
    page = visit(sample, "matrix.html?unfold=1", viewport={"width": 360, "height": 260})
    box = page.locator(".scroll").first
    box.scroll_into_view_if_needed()
    assert box.evaluate("box => (box.scrollTo(999, 999), box.scrollLeft > 9 && box.scrollTop > 9)")
    frame = box.bounding_box()
    assert box.locator("thead").bounding_box()["y"] == pytest.approx(frame["y"], abs=2)
    assert box.locator(".result th").last.bounding_box()["x"] == pytest.approx(frame["x"], abs=2)


def test_a_cell_leads_to_what_it_observed(visit, sample):
    page = visit(sample, "matrix.html")
    page.click("[data-case=clip] summary")
    page.locator("[data-case=clip] .result").last.locator("td").first.click()
    page.wait_for_url("**/cases/clip.html#*")
    assert page.locator("#result-norm-adam tr:has(:target)").is_visible()
    assert "2.9.1 on cpu ✕ fails, as expected emulated" in texts(page, "tr:has(:target)")[0]
    assert texts(page, "pre ins") == ["unscale()"]
    assert page.locator("#result-norm-adam svg").count() == 4
    assert page.locator("#result-norm-adam svg.broken .skipped").count() == 2
    assert "ampsuite repro clip:norm-adam > broken.py" in texts(page, ".commands code")


def test_a_pasted_traceback_lists_causes_and_cases(visit, sample):
    page = visit(sample)
    page.fill("textarea", "  File 'a.py', line 3\n" * 20 + f"create_graph=True\n{NO_CHECKS}")
    assert found(page, ".cause h3")[:2] == ["1. graph-detached", "2. optimizer-params-replaced"]
    assert "Case" not in found(page, ".cause dt")  # no page here shows that message
    assert urlsplit(page.url).query == ""
    page.click("#found .items a")
    page.wait_for_url("**/cases/meta-learning.html")


def test_search_finds_recorded_messages_and_keywords_and_says_when_it_finds_nothing(visit, sample):
    page = visit(sample, "index.html?q=clipping+early")
    assert found(page, ".items a") == ["clip"]
    for text, pages in {
        "[rank0]: RuntimeError: a rare text of 768 words": ["cache"],
        "UserWarning: The card is far too old.": ["k80"],
        "RuntimeError: this matrix is not one that can be inverted": ["pinv"],
        "T4": ["Tesla T4"],
        "Found GPU0 Tesla V100-SXM2-16GB": ["Tesla V100"],
    }.items():
        page.fill("textarea", text)
        assert found(page, ".items a") == pages
    page.fill("textarea", "<img src=x onerror=alert(1)>")
    page.reload()
    assert "Nothing here is a known symptom" in found(page)[0]


def test_the_search_box_and_explain_give_the_same_answers(visit, sample):
    said = [text for symptom in SYMPTOMS for text in symptom.phrases]
    everything = "\n".join(symptom.phrases[0] for symptom in SYMPTOMS)
    samples = [
        *said,
        *(f"{clue.phrases[0]}\n{everything}" for clue in CLUES),
        *(f"[rank1]: \x1b[31m{text[:12]}\r\n{text[12:]} ██ 😀" for text in said[::5]),
        json.dumps(f"\x1b[0m\n{NO_CHECKS}"),
        'x\n│  12 │  raise RuntimeError("unsafe to autocast")\nbest loss: inf',
        "reducing loss scale to 6.1e-05",
    ]
    page = visit(sample, "index.html?q=x")
    found(page)
    answers = page.evaluate(
        """texts => texts.map(text => explain(bareWords(text, SEARCH.knowledge), SEARCH.knowledge))
                         .map(each => [each.causes, each.cases])""",
        samples,
    )
    for text, answer in zip(samples, answers, strict=True):
        expected = explain(text)
        assert answer == [[lead.cause.id for lead in expected.candidates], expected.cases], text


def test_a_case_leads_with_its_symptom_cause_fix_and_script_on_a_phone(visit, sample):
    page = visit(sample, "cases/clip.html", viewport=PHONE)
    assert texts(page, ".lead dt") == ["Symptom", "Cause", "Fix", "Releases"]
    tops = [page.locator(s).first.bounding_box()["y"] for s in (".diff", ".script", ".matrix")]
    assert tops == sorted(tops)
    assert tops[0] < PHONE["height"]
    assert "pip install" in texts(page, "#install")[0]


def test_a_band_leads_to_what_its_newest_release_observed(visit, sample):
    page = visit(sample)
    assert texts(page, ".bands th[scope=row] small") == ["A stale cast", "An inner loop"]
    page.click(".bands td.absent")
    page.wait_for_url("**/cases/cache.html#*")
    assert "2.10.0 on cpu ✓ works" in texts(page, "tr:has(:target)")[0]


def test_the_two_sides_are_chosen_together(visit, sample):
    page = visit(sample, "compare.html?old=2.10.0&new=2.10.0")
    page.select_option("[name=new-on]", "NVIDIA A100")
    page.select_option("[name=old-on]", "cpu")
    assert texts(page, ".verdict .command") == ["ampsuite compare 2.10.0@cpu '2.10.0@NVIDIA A100'"]
    assert texts(page, ".sides tbody a") == ["cache[a]", "meta-learning[a]"]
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
        expect(page.locator("#found .cause h3").first).to_have_text(
            "1. graph-detached", timeout=60_000
        )
        assert len(page.input_value("textarea")) < 20_000
        assert len(texts(page, "#found > p b")) == len(explain(log).sightings)
        page.click("#found .items a")
        page.wait_for_url("**/cases/meta-learning.html")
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
            page.locator(".script button").first.press("Enter")
            page.wait_for_selector("text=Copied")
            page.keyboard.press("Tab")
            with page.expect_download() as download:
                page.keyboard.press("Enter")
            assert download.value.path().read_text(encoding="utf-8") == script
            page.goto(f"{root}/index.html")
            page.press("textarea", "Control+V")
            assert page.input_value("textarea") == script
    assert faults == []


def test_gpu_and_throughput_pages_keep_cards_profiles_and_cpus_apart(visit, sample):
    page = visit(sample, "gpus.html")
    assert texts(page, "#kernels tbody tr")[:2] == [
        "NVIDIA A100 capability 8.0 · ✓",
        "Tesla K80 emulated capability 3.7 ? ✕",
    ]
    page.click("nav >> text=Throughput")
    page.wait_for_url("**/throughput.html")
    card, cpu = texts(page, ".machine")
    assert "100 ±5.0%" in card
    assert "2.50\N{MULTIPLICATION SIGN} fp32" in card
    assert ("tell nothing about a GPU" in card, "tell nothing about a GPU" in cpu) == (False, True)
    assert texts(page, ".nights figcaption") == ["Samples a second", "Ratio to fp32"]
    assert page.locator(".nights circle").count() == 1
    assert ("an earlier run" in card, "an earlier run" in cpu) == (True, False)
    assert texts(page, "#paired td") == ["slower", "1.200", "1.100 to 1.300"]


def test_every_page_fits_a_phone_and_every_link_lands(visit, sample):
    page = visit(sample, viewport=PHONE, color_scheme="dark")
    anchors, links = {path: [] for path in sample.rglob("*.csv")}, set()
    for path in sample.rglob("*.html"):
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
    assert set(found(page, ".items a")) == {MARKUP}
    assert page.locator("x-marker").count() == 0
    for path in site.rglob("*.html"):
        page.goto(path.as_uri())
        assert page.locator("x-marker, [onclick], [href^=javascript]").count() == 0, path.name
        assert "<x-marker>{{7*7}}" in page.locator("main").text_content() or path.stem == "bugs"
