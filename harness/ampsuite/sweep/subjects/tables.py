"""The subjects in the op, module and optimizer tables of the wheel under test."""

import contextlib
import inspect
import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch

from ampsuite.compat import sample_tables
from ampsuite.sweep.observe import works_in_fp32
from ampsuite.sweep.subjects.model import Origin, Sample, Subject, call, fixed, layer
from ampsuite.sweep.subjects.spelling import Speller, Unspellable

_READ = 40  # of a row's samples; some have thousands
_KEPT = 6
_UNSET_MEMORY = re.compile(r"empty|^resize|^as_strided")  # such results differ from run to run

Wanted = Callable[[str], bool]


def ops(wanted: Wanted) -> Iterator[Subject]:
    for row in sample_tables.op_table():
        spellings = _spellings(row.name)
        if spellings and wanted(spellings[0]) and not _UNSET_MEMORY.search(row.name):
            inputs = _read(row.sample_inputs, "cpu", torch.float32, row.supports_autograd)
            # A row may wrap its op to reorder the arguments; the method often takes them as given.
            for spelling in spellings:
                if kept := _best(_spelled(_op_sample, inputs, spelling)):
                    break
            yield Subject(spellings[0], Origin.OP, kept)


def _spellings(name: str) -> list[str]:
    found: Any = torch
    for part in name.split("."):
        found = getattr(found, part, None)
    function = [f"torch.{name}"] * callable(found)
    return function + [f"torch.Tensor.{name}"] * hasattr(torch.Tensor, name)


def _op_sample(given: Any, function: str) -> Sample:
    speller = Speller()
    arguments = speller.arguments([given.input, *given.args], given.kwargs)
    if function.startswith("torch.Tensor."):
        name = function.removeprefix("torch.Tensor.")
        function = f"{arguments.pop(0)}.{name}"
        if not callable(getattr(torch.Tensor, name)):
            return call(function, *speller.operands)
    return call(f"{function}({', '.join(arguments)})", *speller.operands)


def modules(wanted: Wanted) -> Iterator[Subject]:
    for row in sample_tables.module_table():
        name = f"torch.nn.{row.module_cls.__name__}"
        if wanted(name):
            settings = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
            inputs = _read(row.module_inputs_func, row, **settings, training=True)
            yield Subject(name, Origin.LAYER, _best(_spelled(_module_sample, inputs, name)))


def _module_sample(given: Any, name: str) -> Sample:
    made, used, speller = given.constructor_input, given.forward_input, Speller()
    settings = {key: value for key, value in made.kwargs.items() if key not in ("device", "dtype")}
    constructor = f"{name}({', '.join(Speller(inline=True).arguments(made.args, settings))})"
    use = f"self.layer({', '.join(speller.arguments(used.args, used.kwargs))})"
    return layer(constructor, *speller.operands, use=use)


def optimizers(wanted: Wanted) -> Iterator[Subject]:
    for kind, settings in sample_tables.optimizer_table():
        name = f"torch.optim.{kind.__name__}"
        if wanted(name):
            accepted = inspect.signature(kind).parameters
            kernels = [{}, *({key: True} for key in ("foreach", "fused") if key in accepted)]
            merged = [each | kernel for each in settings for kernel in kernels]
            samples = _spelled(_optimizer_sample, merged, name)
            yield Subject(name, Origin.OPTIMIZER, tuple(dict.fromkeys(samples)))


def _optimizer_sample(settings: dict[str, object], name: str) -> Sample:
    """Two steps from zero weights, so that the result is the update."""
    arguments = ", ".join(["weights", *Speller(inline=True).arguments([], settings)])
    body = (
        "weight = torch.zeros_like(a, requires_grad=True)",
        "weight.grad, optimizer = a.clone(), optimizer_of([weight])",
        "optimizer.step()",
        "optimizer.step()",
        "return weight.detach()",
    )
    prologue = (f"def optimizer_of(weights): return {name}({arguments})",)
    return Sample(body, (fixed("torch.rand(9, 15) + 0.5"),), prologue=prologue)


def _read(inputs_of: Callable[..., Iterable[Any]], *args: object, **kwargs: object) -> list[Any]:
    """The inputs up to the first that cannot be made; a subject with none is counted later."""
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)
    inputs: list[Any] = []
    with contextlib.suppress(Exception):
        inputs.extend(itertools.islice(inputs_of(*args, **kwargs), _READ))
    return inputs


def _spelled(spell: Callable[[Any, str], Sample], inputs: list[Any], name: str) -> list[Sample]:
    samples = []
    for given in inputs:
        with contextlib.suppress(Unspellable, RuntimeError):  # a dtype with hardly any ops
            samples.append(spell(given, name))
    return samples


def _best(samples: list[Sample]) -> tuple[Sample, ...]:
    """The fullest sample first, then those that bring a word or a rank that no other has."""
    waiting = sorted((each for each in samples if each.floats), key=_plainness)
    kept: list[Sample] = []
    seen: set[str] = set()
    traits = {sample: _traits(sample) for sample in waiting}
    while waiting and len(kept) < _KEPT:
        sample = max(waiting, key=lambda each: len(traits[each] - seen)) if kept else waiting[0]
        waiting.remove(sample)
        if len(kept) > 1 and traits[sample] <= seen:
            break
        if works_in_fp32(sample):
            kept.append(sample)
            seen |= traits[sample]
    return tuple(kept)


def _rank(source: str) -> int:
    """0 for a tensor without elements, else one more than its dimensions."""
    if source.startswith("torch.zeros"):
        return 0
    if literal := re.match(r"torch\.tensor\((\[*)", source):
        return 1 + len(literal[1])
    return 1 + len(re.findall(r"\d+", re.findall(r"\(([\d, ]*)\)", source)[0]))


def _plainness(sample: Sample) -> tuple[bool, int, bool, int]:
    ranks = [_rank(operand.source) for operand in sample.operands]
    return 0 in ranks, -sample.floats, 1 in ranks, -min(ranks[0], 3)


def _traits(sample: Sample) -> set[str]:
    words = re.findall(r"[A-Za-z_]\w+(?:=[A-Za-z']+)?", " ".join(sample.members + sample.body))
    return {*words, " ".join(str(_rank(operand.source)) for operand in sample.operands)}
