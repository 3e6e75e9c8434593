"""Times the report on one night of records and on many, and its search and filters in a browser.

    python benchmarks/report_build.py [FOLDER] [--nights 30]

Later nights are the folder's records again, with other dates and slightly other throughput.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from report_screenshot import open_page

from ampsuite.results.records.read import find_records

# Each is timed from the change of a control to the end of the second frame: a case that comes into
# sight is drawn one frame late.
FILTERS = (
    ("family", "torch-bugs"),
    ("cause", "graph-detached"),
    ("verdict", "reproduced"),
    ("verdict", "unexpected"),
    ("device", "cpu"),
    ("differs", "1"),
)
APPLY = """async ([name, value]) => {
  const control = document.getElementById("filters").elements[name];
  const start = performance.now();
  if (control.type === "checkbox") control.checked = Boolean(value); else control.value = value;
  control.dispatchEvent(new Event("change", { bubbles: true }));
  const frame = () => new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  await frame();
  await frame();
  return performance.now() - start;
}"""

WATCH_TASKS = """() => {
  window.longest = 50;  // the browser reports no shorter task
  new PerformanceObserver((seen) => {
    longest = Math.max(longest, ...seen.getEntries().map((task) => task.duration));
  }).observe({ type: "longtask" });
}"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def write_nights(source: Path, into: Path, nights: int) -> list[Path]:
    noise = random.Random(0)
    folders = [into / f"night-{night}" for night in range(nights)]
    for number, path in enumerate(find_records(source)):
        record = json.loads(path.read_bytes())
        for night, folder in enumerate(folders):
            start = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(night, seconds=number)
            record["started"] = start.isoformat()
            for figure in record.get("throughput", []):
                figure["samples_per_s"] *= noise.uniform(0.98, 1.02)
            folder.mkdir(exist_ok=True)
            (folder / f"{number}.json").write_text(json.dumps(record, separators=(",", ":")))
    return folders


def build(folders: list[Path], out: Path) -> Cost:
    start = time.perf_counter()
    command = [sys.executable, "-m", "ampsuite", "report", *map(str, folders), "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("the build failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1024)


def slowest_filter(matrix: Path, unfolded: bool) -> str:
    """The median of five tries, for the slowest filter to set or to clear."""
    with open_page(matrix) as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy() -> float:
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(float(each["value"]) for each in metrics if each["name"] == "TaskDuration")

        page.evaluate(APPLY, ["unfold", "1" * unfolded])
        wall, cpu = defaultdict(list), defaultdict(list)
        for name, value in FILTERS * 5:
            for chosen in (value, ""):
                before = busy()
                wall[name, value, chosen].append(page.evaluate(APPLY, [name, chosen]))
                cpu[name, value, chosen].append(1000 * (busy() - before))
    wall_ms, cpu_ms = (max(map(statistics.median, times.values())) for times in (wall, cpu))
    return f"{wall_ms:.0f} ms ({cpu_ms:.0f} ms of the page's CPU)"


def long_log(index: Path) -> str:
    lines = "".join(f"epoch 3 step {n} loss {1 / n:.5f} lr 3.0e-04\n" for n in range(1, 25_000))
    with open_page(index) as page:
        page.focus("textarea")
        page.evaluate(WATCH_TASKS)
        start = time.perf_counter()
        page.keyboard.insert_text(f"{lines}No inf checks were recorded for this optimizer.")
        page.wait_for_selector("#found .cause")
        seconds = time.perf_counter() - start
        return f"{seconds:.1f} s, with no pause over {page.evaluate('longest'):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("reports/recorded"))
    parser.add_argument("--nights", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_nights(arguments.folder, Path(scratch), arguments.nights)
        index = Path(scratch, "site", "index.html")
        first = None
        for nights in sorted({1, max(1, arguments.nights // 3), arguments.nights}):
            sizes = [path.stat().st_size for night in folders[:nights] for path in night.iterdir()]
            cost = build(folders[:nights], index.parent)
            first = first or cost
            print(
                f"{nights:3} nights, {len(sizes):5} records, {sum(sizes) / 1e6:4.0f} MB: "
                f"{cost.seconds:5.1f} s ({cost.cpu_seconds:.1f} s of CPU, "
                f"{cost.cpu_seconds / first.cpu_seconds:.1f} times one night), "
                f"peak {cost.megabytes:.0f} MB",
                flush=True,
            )
        loaded = re.findall(r'"(assets/[\w-]+\.(?:js|css))"', index.read_text(encoding="utf-8"))
        size = sum((index.parent / name).stat().st_size for name in (index.name, *loaded))
        searched = (index.parent / "assets" / "search-data.js").stat().st_size
        print(f"front page: {size / 1e3:.0f} kB, and {searched / 1e3:.0f} kB for a search")
        print(f"a log of 1 MB: {long_log(index)}")
        matrix = index.with_name("matrix.html")
        print(f"slowest filter: {slowest_filter(matrix, unfolded=False)}")
        print(f"slowest filter, every row unfolded: {slowest_filter(matrix, unfolded=True)}")


if __name__ == "__main__":
    main()
