"""What browsers differ in: history, the clipboard, downloads, and scripts loaded from disk."""

import pytest
from marionette_driver import Wait
from marionette_driver.errors import MarionetteException
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

NO_CHECKS = "AssertionError: No inf checks were recorded for this optimizer."


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def firefox(program, downloads, tmp_path_factory):
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        "dom.events.testing.asyncClipboard": True,
    }
    driver = Marionette(
        bin=program("firefox-esr", "firefox"),
        headless=True,
        prefs=preferences,
        port=0,
        gecko_log=str(tmp_path_factory.mktemp("firefox") / "log"),
    )
    driver.start_session()
    yield driver
    profile = driver.instance.profile
    driver.cleanup()
    profile.cleanup()


@pytest.mark.parametrize("over_http", [False, True])
def test_from_a_long_log_to_a_comparison_and_a_script(
    firefox, downloads, sample, served, over_http
):
    root = served if over_http else sample.as_uri()

    def until(condition):
        return Wait(firefox, timeout=60, ignored_exceptions=MarionetteException).until(condition)

    def find(selector):
        return until(lambda _: firefox.find_element("css selector", selector))

    def paste():
        find("textarea").send_keys(Keys.CONTROL, "v", Keys.NULL)

    firefox.navigate(f"{root}/index.html")
    noise = "step 1000 of the run, loss INFO 0.25\n" * 15_000
    copy = "return navigator.clipboard.writeText(arguments[0])"
    firefox.execute_script(copy, [f"{noise}create_graph=True\n{NO_CHECKS}\n{noise}"], sandbox=None)
    paste()
    assert find("#found .cause small").text == "graph-detached"
    find("#found h3 a").click()
    assert find(".lead")
    for move in (firefox.go_back, firefox.refresh):
        move()
        assert find("#found .cause small").text == "graph-detached"
        assert len(find("textarea").get_property("value")) < 20_000

    firefox.navigate(f"{root}/compare.html?old=2.9.1&new=2.9.1")
    find("[name=new] option:nth-child(2)").click()
    firefox.refresh()
    assert find(".verdict h2").text.endswith("block the move from torch 2.9.1 to 2.10.0.")

    firefox.navigate(f"{root}/matrix.html?differs=1")
    assert find("output").text == "1 of 4 cases"

    firefox.navigate(f"{root}/cases/clip.html")
    find(".script:last-child button").send_keys(Keys.ENTER)
    until(lambda _: find(".script:last-child button").text == "Copied")
    find(".script:last-child a").send_keys(Keys.ENTER)
    saved = downloads / "clip-norm-sgd.py"
    script = until(lambda _: saved.exists() and saved.read_text(encoding="utf-8"))
    saved.unlink()
    firefox.navigate(f"{root}/index.html")
    paste()
    assert find("textarea").get_property("value") == script
    assert script.startswith("# It fails: 1 < 2 & é\n\ndef train")
