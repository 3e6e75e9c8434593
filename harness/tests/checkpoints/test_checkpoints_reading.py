import contextlib
import gzip
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile
from math import inf, nan
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ampsuite.common.paths import child_environment
from ampsuite.diagnose.checkpoints import tensors
from ampsuite.diagnose.checkpoints.formats import opened
from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint
from ampsuite.errors import UserError

both_formats = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


class Calls:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Subclass(torch.Tensor):
    pass


def where(path):
    return [place for finding in inspect_checkpoint(path).findings for place in finding.where]


def repack(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)
    return path


@both_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_code_never_runs(saved, tmp_path, legacy, protocol):
    marker = tmp_path / "ran"
    contents = {
        "direct": Calls(Path.touch, marker),
        "nested": Calls(pickle.loads, pickle.dumps(Calls(Path.touch, marker))),
        "w": torch.tensor([nan]),
    }
    path = saved(contents, legacy=legacy, pickle_protocol=protocol)
    assert where(path) == ["w: 1 NaN of 1"]
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def test_nothing_is_imported_not_even_torch(saved):
    path = saved({"w": torch.ones(1), "unknown": Calls(Subclass), "dtype": torch.float16})
    code = (
        "import sys, pathlib; "
        "from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint;"
        "assert inspect_checkpoint(pathlib.Path(sys.argv[1])).tensors == 1;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True, env=child_environment())


@both_formats
def test_whole_objects_are_looked_into(saved, legacy):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([nan, 0])).sum().backward()
    optimizer.step()
    contents = {"model": model, "optimizer": optimizer}
    contents["itself"] = contents
    assert where(saved(contents, legacy=legacy)) == [
        "model/0/weight: 2 NaN of 4",
        "optimizer/state/0/exp_avg: 2 NaN of 4",
        "optimizer/state/0/exp_avg_sq: 2 NaN of 4",
    ]


@pytest.mark.parametrize("wrap", [torch.Tensor.to_sparse, lambda t: t.as_subclass(Subclass)])
def test_wrapped_tensors(saved, wrap):
    assert len(where(saved({"w": wrap(torch.tensor([0, 1, nan]))}))) == 1


@pytest.mark.parametrize(
    "name", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"]
)
@pytest.mark.parametrize("safely", [False, True], ids=["torch", "safetensors"])
def test_each_dtype_is_counted_as_torch_counts_it(saved, saved_safely, name, safely):
    dtype = getattr(torch, name, None) or pytest.skip(f"this torch has no {name}")
    limits = torch.finfo(dtype)
    values = [0, limits.max, limits.min, nan, -nan, inf, -inf, -inf]
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    with opened((saved_safely if safely else saved)({"w": tensor}), pytest.fail) as read:
        stats = read["w"].stats()
    exact = tensor.double()
    expected = [exact.isnan().sum(), exact.isposinf().sum(), exact.isneginf().sum()]
    assert [stats.nan, stats.plus_inf, stats.minus_inf] == expected


@settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    cuts=st.tuples(
        *[st.builds(slice, st.integers(0, 3), st.integers(2, 7), st.integers(1, 3))] * 3
    ),
    order=st.permutations([0, 1, 2]),
    chunk=st.integers(1, 300),
    dtype=st.sampled_from([torch.float16, torch.complex64]),
    legacy=st.booleans(),
)
def test_a_view_is_judged_by_what_it_shows(saved, monkeypatch, cuts, order, chunk, dtype, legacy):
    monkeypatch.setattr(tensors, "CHUNK", chunk)
    torch.manual_seed(0)
    view = torch.randn(5, 6, 7).log().to(dtype)[cuts].permute(order)
    with opened(saved(view, legacy=legacy), pytest.fail) as read:
        stats = read.stats()
    reals = torch.view_as_real(view) if view.is_complex() else view
    assert (stats.values, stats.nan) == (reals.numel(), reals.isnan().sum())


def test_tensors_saved_on_a_card_need_none(saved):
    path = repack(
        saved({"w": torch.tensor([nan])}),
        lambda name, data: data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:7"),
    )
    assert b"cuda:7" in path.read_bytes()
    assert where(path) == ["w: 1 NaN of 1"]


def test_an_archive_that_was_compressed_again(saved):
    path = repack(saved({"w": torch.tensor([0, inf])}), compression=zipfile.ZIP_DEFLATED)
    assert where(path) == ["w: 1 +inf of 2"]


@both_formats
def test_memory_does_not_grow_with_the_file(saved, legacy):
    weight = torch.zeros(2**24)
    weight[-1] = nan
    path = saved({"weight": weight}, legacy=legacy)
    tracemalloc.start()
    found, (_, peak) = where(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == ["weight: 1 NaN of 16,777,216"]
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><title>403</title>", "web page"),
        ('{"loss": 1}\r\n'.encode("utf-16"), "text file"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (pickle.dumps({}), "plain pickle"),
        (bytes(4096), "zeros"),
        (b"PK\5\6" + bytes(18), "did not write"),
        (b"\5" + bytes(7) + b"{nope", "header is damaged"),
        (bytes(range(1, 255)), "neither"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, data, cause):
    (tmp_path / "x.pt").write_bytes(data)
    with pytest.raises(UserError, match=f"x.pt: .*{cause}"):
        inspect_checkpoint(tmp_path / "x.pt")


def test_missing_parts_are_named(saved, saved_safely, tmp_path):
    with pytest.raises(UserError, match="no checkpoint files"):
        inspect_checkpoint(tmp_path)
    saved_safely({"a": torch.ones(1)}, "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-16")
    (problem,) = inspect_checkpoint(tmp_path).unreadable
    assert "two.safetensors: No such file" in problem
    with pytest.raises(UserError, match="lacks data/0"):
        where(repack(saved(torch.ones(1)), lambda name, data: None if "data/" in name else data))
    with pytest.raises(UserError, match="nothing was checked"):
        where(saved({"epoch": 3}))


@pytest.fixture(params=["zip", "legacy", "safetensors"])
def any_format(request, trained, saved, saved_safely):
    if request.param == "safetensors":
        return saved_safely(trained["model"])
    return saved(trained, legacy=request.param == "legacy")


def test_a_file_cut_anywhere_is_called_truncated(any_format):
    whole = any_format.read_bytes()
    for length in [*range(20, len(whole), 97), len(whole) - 1]:
        any_format.write_bytes(whole[:length])
        with pytest.raises(UserError, match=": truncated"):
            inspect_checkpoint(any_format)


def test_damage_never_gives_a_traceback(any_format):
    whole, chance = any_format.read_bytes(), random.Random(0)
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(chance.choice([1, 2, 8])):
            damaged[chance.randrange(len(whole))] = chance.randrange(256)
        any_format.write_bytes(damaged)
        with contextlib.suppress(UserError):
            inspect_checkpoint(any_format)


@pytest.mark.parametrize(
    ("key", "said"),
    [
        (pickle.EMPTY_TUPLE + pickle.TUPLE1 * 300_000, b"nested too deeply"),
        (pickle.MARK * 300_000 + pickle.TUPLE * 300_000, b"nested too deeply"),
        (pickle.EMPTY_TUPLE + (pickle.DUP + pickle.TUPLE2) * 200, b"holds no"),  # 2**200 to hash
    ],
    ids=["deep", "deep-with-marks", "doubled"],
)
def test_no_key_crashes_or_hangs_the_interpreter(tmp_path, key, said):
    with zipfile.ZipFile(tmp_path / "keys.pt", "w") as archive:
        archive.writestr("keys/data.pkl", b"\x80\x02}" + key + b"Ns.")
    command = [sys.executable, "-m", "ampsuite", "inspect", tmp_path / "keys.pt"]
    ran = subprocess.run(command, env=child_environment(), capture_output=True, timeout=60)
    assert ran.returncode == 2 and said in ran.stderr
