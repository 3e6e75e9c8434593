"""The subjects themselves: how table rows become samples, and that the suite's own can run."""

import types

import pytest
import torch

from ampsuite.compat import sample_tables
from ampsuite.compat.api import at_least
from ampsuite.sweep import coverage
from ampsuite.sweep.observe import works_in_fp32
from ampsuite.sweep.subjects import own, programs, tables
from ampsuite.sweep.subjects.model import Breadth, call, like, op, x


def read(monkeypatch, name, inputs, wrapper=None, dtype=torch.float32):
    """The subjects of a table with one row, whose `inputs` are of the dtype that is asked for."""

    def samples(row, device, asked, requires_grad):
        first, *rest = inputs(
            lambda *shape: torch.ones(shape, dtype=asked, requires_grad=requires_grad)
        )
        yield types.SimpleNamespace(input=first, args=rest, kwargs={})

    row = types.SimpleNamespace(
        name=name,
        op=wrapper,
        sample_inputs_func=samples,
        supported_dtypes=lambda device: {dtype},
        supports_autograd=True,
        supports_out=True,
    )
    monkeypatch.setattr(sample_tables, "op_table", lambda: [row])
    return {subject.name: subject for subject in tables.ops(lambda name: True)}


def lines(subjects):
    return {name: [sample.body[0] for sample in each.samples] for name, each in subjects.items()}


def test_a_row_that_reorders_its_arguments_is_spelled_as_it_calls_its_op(monkeypatch):
    found = read(
        monkeypatch,
        "nn.functional.embedding",
        lambda make: (make(5, 3), torch.tensor([1, 4])),
        lambda weight, ids: torch.nn.functional.embedding(ids, weight),
    )
    [sample] = found["torch.nn.functional.embedding"].samples
    assert sample.body == ("return torch.nn.functional.embedding(b, a)",)
    assert [operand.role for operand in sample.operands] == ["trained", "as is"]


def test_a_row_for_integers_alone_is_swept_in_eager(monkeypatch):
    found = read(monkeypatch, "nn.functional.one_hot", lambda make: [make(3)], dtype=torch.int64)
    [subject] = found.values()
    assert subject.breadth == Breadth.EAGER and [s.floats for s in subject.samples] == [0]


def test_a_row_brings_the_forms_that_write(monkeypatch):
    assert lines(read(monkeypatch, "addmm", lambda make: [make(2, 2)] * 3)) == {
        "torch.addmm": ["return torch.addmm(a, b, c)"],
        "torch.addmm(out)": ["return torch.addmm(a, b, c, out=a.new_empty(0)).clone()"],
        "torch.Tensor.addmm_": ["return a.clone().addmm_(b, c).clone()"],
    }
    [relu] = lines(read(monkeypatch, "nn.functional.relu", lambda make: [make(2)])).values()
    assert "inplace=True" in relu[1]
    assert "torch.sin(out)" not in read(monkeypatch, "sin", lambda make: [make(2)])


@pytest.mark.skipif(not at_least("2.14"), reason="older releases lack many of them")
def test_each_own_subject_runs_in_fp32():
    """A slip in a sample's text would otherwise pass for something that the release lacks."""
    slow = ("flex_attention", "DTensor")
    need_a_gpu = ("scaled_addmm", "SyncBatchNorm")
    subjects = [s for s in own.SUBJECTS if not s.name.endswith(slow + need_a_gpu)]
    assert [s.name for s in subjects if not works_in_fp32(s.samples[0])] == []


def test_a_program_raises_in_fp32_only_if_it_is_meant_to():
    for subject in programs.subjects():
        [sample] = subject.samples
        features = programs.features(sample.program)
        if len(features) <= 2 and sample.plain and at_least("2.4"):
            assert works_in_fp32(sample) != bool(features & {"raise", "error"}), sample.body


def test_a_form_with_another_dtype_than_the_usual_one_fails():
    assert works_in_fp32(like(call("a * 2", x(2)), "a + a"))
    assert not works_in_fp32(like(call("a.double() * 2", x(2)), "a + a"))


def test_what_never_ran_is_named():
    subjects = [
        op("nn.functional.relu", call("F.relu(a)", x(2))),
        op("nn.functional.gelu"),
        op("newer", call("torch.newer(a)", x(2))),
    ]
    named = set(coverage.uncovered(subjects, {"aten::mm"}, "cpu", idle={"torch.newer"}))
    assert {"torch.newer", "torch.nn.functional.gelu", "torch.nn.Linear", "aten::bmm"} <= named
    assert not {"torch.nn.functional.relu", "aten::mm"} & named
