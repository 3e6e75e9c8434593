import functools
import http.server
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from ampsuite.results.history.merge import History
from ampsuite.results.records.schema import (
    OK_VERDICTS,
    CaseText,
    Comparison,
    Curve,
    Environment,
    Gpu,
    Raised,
    Ratio,
    Record,
    Result,
    ScenarioText,
    ScriptPair,
    Sweep,
    SweepFinding,
    Throughput,
    environment_error,
    pack_scripts,
)
from ampsuite.results.records.write import write_record
from ampsuite.results.site.build import build_report
from ampsuite.results.site.cases import known_cases


def result(name, verdict="reproduced", evidence="cpu", **fields):
    case, _, rest = name.partition("[")
    fields = {"scenario": rest.rstrip("]").partition("-")[0], **fields}
    return Result(name, case, verdict, verdict in OK_VERDICTS, evidence, **fields)


def run(torch, *results, day=1, on=None, **fields):
    environment = Environment(torch, **{"device": "cpu", **(on or {})})
    return Record(environment, list(results), started=f"2026-03-{day:02}T02:00:00Z", **fields)


def site(folder, *records):
    for record in records:
        write_record(record, folder)
    assert build_report([folder / "runs"], folder / "site") == []
    return folder / "site"


@pytest.fixture(scope="session")
def make():
    """Builders of results, records, timelines and sites."""
    return SimpleNamespace(
        result=result,
        run=run,
        cases=lambda *records: known_cases(History(records)),
        site=site,
        timelines=lambda *records: History(records, details=True).timelines(),
    )


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A site with two releases on a CPU, a GPU, a profile, a broken column and a comparison."""
    code = "def train():\n    backward()\n{}    clip(1.0)\n"
    clip = ScenarioText("", "clip-before-unscale", code.format(""), code.format("    unscale()\n"))
    pair = ScriptPair(f"# It fails: 1 < 2 & é\n\n{clip.broken}", f"# It trains\n\n{clip.fixed}")
    scripts = pack_scripts({"clip[norm-sgd]": pair})
    cases = {
        "clip": CaseText(
            "Clipping too early", "scaler-calls", "", [], {"norm": clip}, scripts=scripts
        ),
        "cache": CaseText("A stale cast", "torch-bugs", sources=["https://example.org/1"]),
        "meta-learning": CaseText("An inner loop", "threads"),
    }
    curves = {"broken": Curve([2, 1, None], [8, 8, 4], [2]), "fixed": Curve([2, 1, 0.5], [8] * 3)}

    def results(cache, inner, evidence="cpu"):
        return (
            *(
                result(
                    name,
                    evidence=evidence,
                    cause=clip.cause,
                    message="slow",
                    symptom="slow",
                    curves=curves,
                    notes={"x": cache},
                )
                for name in ("clip[norm-sgd]", "clip[norm-adam]")
            ),
            result(
                "cache[a]", cache, evidence, raised=Raised("OSError", "a rare text of 12 words")
            ),
            result("meta-learning[a]", inner, evidence, cause="graph-detached"),
        )

    speeds = [Throughput("clip", "fp32", 100, spread=0.1), Throughput("clip", "fp16", 250)]
    gpu = {"device": "cuda", "gpu": Gpu("NVIDIA A100", "8.0", False, True, ["fp32", "fp16"])}
    halved = [speeds[0], Throughput("clip", "fp16", 125)]
    profile = {"device": "k80", "gpu": Gpu("Tesla K80", "3.7", True, False, ["fp32"])}
    paired = Comparison(Environment("2.9.1", "cpu"), [Ratio("clip", "slower", 1.2, 1.1, 1.3)])
    full = {"cases": cases, "throughput": speeds}
    found = SweepFinding(
        "eager-raises-pinv",
        "pinv",
        "eager",
        "raises",
        "raises in backward: this matrix is not one that can be inverted (bf16)",
        False,
        script="f()",
    )
    broken = environment_error(Environment("2.11.0", "cpu"), "no such wheel")
    sweep = Sweep(["eager"], [found])
    return site(
        tmp_path_factory.mktemp("sample"),
        run("2.9.1", *results("reproduced", "unsupported", "emulated"), cases=cases),
        run("2.10.0", *results("absent", "reproduced"), **full),
        run(
            "2.10.0",
            *results("absent", "changed"),
            day=2,
            sweep=sweep,
            cases=cases,
            throughput=halved,
        ),
        run("2.10.0", *results("absent", "reproduced", "gpu")[:2], on=gpu, **full),
        run(
            "2.10.0",
            result("k80[a]", evidence="emulated", notes={"complaint": "The GPU is far too old"}),
            on=profile,
        ),
        run("2.10.0", comparison=paired),
        replace(broken, started="2026-03-02T02:00:00Z"),
    )


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The site of the records that the repository ships."""
    out = tmp_path_factory.mktemp("recorded")
    assert build_report([Path(__file__).parents[3] / "reports" / "recorded"], out) == []
    return out


@pytest.fixture(scope="session")
def program():
    """The first of some names that is on the PATH. CI may not skip a browser."""

    def find(*names):
        if path := next(filter(None, map(shutil.which, names)), None):
            return path
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")

    return find


@pytest.fixture(scope="module")
def browser(program):
    chromium = program("chromium", "chromium-browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def served(sample):
    """The sample's address under a sub-path, as a pages host serves a project's site."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=sample.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{sample.name}"
        server.shutdown()


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on a console error or a request that leaves the site."""
    contexts, faults = [], []

    def open_page(folder, address="index.html", **options):
        def check(route):
            if route.request.url.startswith(f"{folder.as_uri()}/"):
                route.continue_()
            else:
                faults.append(route.request.url)
                route.abort()

        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.route("**/*", check)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("requestfailed", lambda r: "ABORTED" in r.failure or faults.append(r.url))
        page.goto(f"{folder.as_uri()}/{address}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
