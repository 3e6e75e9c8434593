import bz2
import gzip
import json
import lzma
import os
import random
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import pytest

import ampsuite
from ampsuite.diagnose.explain import inputs
from ampsuite.diagnose.explain.explanation import as_text, explain
from ampsuite.errors import UserError

ERROR = "ValueError: Attempting to unscale FP16 gradients."
LOG = f"époque 1 ██▌\nloss 0.4\n{ERROR}\n"


def command(*arguments, stdin=b""):
    environment = os.environ | {"PYTHONPATH": str(Path(ampsuite.__file__).parent.parent)}
    line = [sys.executable, "-m", "ampsuite", "explain", *arguments]
    return subprocess.run(line, input=stdin, capture_output=True, env=environment)


def explained(*arguments):
    return explain(inputs.read_pieces([str(each) for each in arguments]))


def test_a_text_that_begins_with_dashes_gets_its_cause_check_fix_and_case():
    done = command(f"{'-' * 40}\n{ERROR} [/bold]")
    assert done.returncode == 1
    for part in (
        "1. fp16-params",
        "Check:",
        "Fix:",
        "repro fp16-params:",
        "[/bold]",
    ):
        assert part in done.stdout.decode()


def test_a_pipe_is_read_by_default():
    found = json.loads(command("--json", stdin=LOG.encode("utf-16")).stdout)
    assert [each["cause"] for each in found["causes"]] == ["fp16-params"]
    assert (found["symptoms"][0]["line"], found["symptoms"][0]["text"]) == (3, ERROR)


def test_what_healthy_runs_print_is_explained_and_is_no_finding():
    done = command("Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512.0")
    assert done.returncode == 0
    assert b"Healthy at the start" in done.stdout


def test_an_unknown_text_is_not_called_healthy():
    done = command("KeyError:", "'labels'")
    assert done.returncode == 0
    assert b"No known mixed-precision symptom" in done.stdout


@pytest.mark.parametrize(
    "saved",
    [
        *(LOG.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        LOG.encode("cp1252", "replace"),
        LOG.replace("\n", "\r\n").encode(),
        gzip.compress(LOG.encode(), mtime=0),
        bz2.compress(LOG.encode(), 1),
        lzma.compress(LOG.encode()),
    ],
    ids=["bom", "utf-16", "utf-16-bare", "utf-32", "cp1252", "crlf", "gzip", "bzip2", "xz"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "log").write_bytes(saved)
    assert explained(tmp_path / "log") == explain(LOG)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("hole", [1, 2, 3, 300, 4097, 2**20 - 2, 2**21 + 6])
def test_a_log_may_begin_with_nul_bytes(tmp_path, hole, encoding):
    (tmp_path / "log").write_bytes(("\0" * hole + LOG).encode(encoding))
    assert explained(tmp_path / "log") == explain(LOG)


@pytest.mark.parametrize("hole", [7, 300, 4096, 100_001])
def test_or_have_them_in_the_middle(tmp_path, hole):
    (tmp_path / "log").write_bytes(b"started\n" + b"\0" * hole + LOG.encode())
    assert explained(tmp_path / "log").candidates == explain(LOG).candidates


@pytest.mark.parametrize(
    "typed",
    [
        *(["train.lgo"], ["trainlog"], ["nan_loss.csv"], ["slurm-12.stdout"], ["my run.log"]),
        *(["logs/run 2/out"], ["runs/lr=0.1/out"], [r"C:\runs\out"], ["train.log", "eval.lgo"]),
    ],
    ids=" ".join,
)
def test_a_mistyped_file_name_is_not_taken_for_text(typed):
    with pytest.raises(UserError, match=r"no such file|one file"):
        explained(*typed)


@pytest.mark.parametrize(
    "text", ["train/loss_step=nan.0", "CUBLAS_STATUS_ARCH_MISMATCH", "NaN loss in train.py"]
)
def test_a_short_text_is_not_taken_for_a_file_name(text):
    assert explained(text).candidates


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04weights", "ampsuite inspect"),
        (gzip.compress(LOG.encode(), mtime=0)[:30], "ended before"),
        (None, "no such file"),
    ],
    ids=["empty", "checkpoint", "cut-gzip", "missing"],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "train.log").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        explained(tmp_path / "train.log")


@pytest.mark.parametrize(
    "content",
    [
        zlib.compress(LOG.encode()),
        gzip.compress(bz2.compress(LOG.encode()), mtime=0),
        random.Random(0).randbytes(1000),
        struct.pack("999e", *(number / 7 for number in range(999))),
        struct.pack("<Q", 2**17) + b'{"weight":' + b" " * 2**17,
    ],
    ids=["zlib", "packed-twice", "random", "fp16", "safetensors"],
)
def test_no_binary_file_passes_for_a_log_without_a_symptom(tmp_path, content):
    (tmp_path / "train.log").write_bytes(content)
    with pytest.raises(UserError, match="not text"):
        explained(tmp_path / "train.log")


def test_a_folder_and_a_mistyped_option_are_refused(tmp_path):
    with pytest.raises(UserError, match="directory"):
        explained(tmp_path)
    with pytest.raises(UserError, match="no such option: --jsn"):
        explained("--jsn", ERROR)


def test_a_text_too_long_for_a_file_name_is_text():
    assert explained("x" * 5000 + f" {ERROR}").candidates


def test_a_quoted_line_cannot_steer_the_terminal():
    assert "\x1b" not in as_text(explain(f"\x1b]0;title\x07{ERROR}\x1b[2J"))


def test_the_quote_from_a_long_line_holds_the_symptom():
    (sighting,) = explain(f"{'step 1 done; ' * 900}{ERROR}").sightings
    assert "unscale FP16" in sighting.quote


@pytest.mark.parametrize("end", ["\n", " "], ids=["lines", "one-line"])
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch, end):
    monkeypatch.setattr(inputs, "PIECE_BYTES", 2**14)

    def peak(steps):
        (tmp_path / "log").write_text(f"step 1 loss 0.5{end}" * steps + ERROR)
        tracemalloc.start()
        try:
            assert explained(tmp_path / "log").candidates
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(4_000)
    assert peak(40_000) < 1.2 * small
