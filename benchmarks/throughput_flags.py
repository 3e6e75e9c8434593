"""Scores the rule for suspected slowdowns on real repeated runs of one torch.

    python benchmarks/throughput_flags.py FOLDER [--nights 40] [--only EXPRESSION]

Each night builds, warms up and times the workloads with the runner's own timing module, and adds
a record to FOLDER. Nothing changes between nights, so every flag is false. Then each figure of
each night is halved in turn, and has to be flagged. `--nights 0` scores what FOLDER holds.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from ampsuite import runner
from ampsuite.common.paths import case_files
from ampsuite.results.history.merge import History
from ampsuite.results.history.problems import started
from ampsuite.results.history.throughput import Reading, SpeedSeries, speed_series
from ampsuite.results.records.decode import decode
from ampsuite.results.records.read import find_records, read_record
from ampsuite.results.records.schema import Record, Throughput, now
from ampsuite.results.records.write import write_record
from ampsuite.runner.environment import describe_environment
from ampsuite.runner.throughput import REQUEST, read_log

# A CPU without fp16 arithmetic takes ten times as long over each of those steps.
SMALL = "(resume or foreach or wav2vec2 or spectrogram) and not fp16"


def run_nights(folder: Path, nights: int, only: str) -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "timing.jsonl")
        files = [str(path) for path in case_files() if path.parent.name == "threads"]
        os.environ[REQUEST] = json.dumps({"files": files, "device": "cpu", "log": str(log)})
        options = [
            *(
                str(Path(runner.__file__).with_name("throughput_benchmark.py")),
                "-k",
                only,
                "-c",
                os.devnull,
            ),
            *("--rootdir", scratch, "--noconftest", "--import-mode=importlib"),
        ]
        for _ in range(nights):
            log.write_text("")
            start = now()
            with contextlib.redirect_stdout(io.StringIO()):
                pytest.main(options)
            figures = [decode(Throughput, entry) for entry in read_log(log).values()]
            write_record(Record(describe_environment("cpu"), [], figures, started=start), folder)
            print(f"{len(figures)} figures, at a load of {os.getloadavg()[0]:.1f}", flush=True)


def series_of(nights: list[Record]) -> list[SpeedSeries]:
    return speed_series(History(nights).timelines())


def halved(series: SpeedSeries, alone: bool) -> SpeedSeries:
    """Alone, a 16-bit figure loses half of its ratio to fp32 as well."""
    last = series.latest
    figure = replace(last.figure, samples_per_s=last.rate / 2)
    fp32 = last.fp32
    if fp32 and not alone:
        fp32 = replace(fp32, samples_per_s=fp32.samples_per_s / 2)
    return replace(series, readings=[*series.readings[:-1], Reading(last.run, figure, fp32)])


def score(nights: list[Record], past: int) -> str:
    """Each night is held to the `past` nights before it, or as many as there are."""
    judged = [series_of(nights[max(0, n - past) : n + 1]) for n in range(1, len(nights))]
    every = [series for night in judged for series in night]
    false_nights = sum(any(series.suspicions for series in night) for night in judged)
    planted = [halved(series, alone) for series in every for alone in (True, False)]
    caught = sum(any(s.measure != "memory" for s in series.suspicions) for series in planted)
    return (
        f"false flags on {false_nights} of {len(judged)} nights "
        f"({sum(bool(series.suspicions) for series in every)} of {len(every)} figures); "
        f"{caught} of {len(planted)} halvings flagged"
    )


def print_scores(folder: Path) -> None:
    nights = sorted(map(read_record, find_records(folder)), key=started)
    for measure in ("rate", "calibrated"):
        values = [[getattr(r, measure) or 1 for r in each.readings] for each in series_of(nights)]
        print(f"widest range of a series' {measure}: {max(max(v) / min(v) for v in values):.2f}")
    bare = [
        replace(night, throughput=[replace(figure, yardstick=0) for figure in night.throughput])
        for night in nights
    ]
    print(f"with all of the history: {score(nights, len(nights))}")
    print(f"with only the night before: {score(nights, 1)}")
    print(f"without the yardstick: {score(bare, len(nights))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nights", type=int, default=40)
    parser.add_argument("--only", default=SMALL, help="The workloads, as for pytest's -k.")
    arguments = parser.parse_args()
    run_nights(arguments.folder, arguments.nights, arguments.only)
    print_scores(arguments.folder)


if __name__ == "__main__":
    main()
