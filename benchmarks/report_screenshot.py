"""Retakes the picture of the report's front page that the docs show.

python benchmarks/report_screenshot.py [FOLDER] [--to docs/report.png]
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from ampsuite.results.site.build import build_report


@contextlib.contextmanager
def open_page(path: Path) -> Iterator[Page]:
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1366, "height": 1060})
        page.goto(path.resolve().as_uri())
        yield page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("reports/recorded"))
    parser.add_argument("--to", type=Path, default=Path("docs/report.png"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as site:
        if complaints := build_report([arguments.folder], Path(site)):
            sys.exit("\n".join(complaints))
        with open_page(Path(site, "index.html")) as page:
            page.screenshot(path=arguments.to)


if __name__ == "__main__":
    main()
