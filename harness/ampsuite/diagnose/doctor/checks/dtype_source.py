"""Where a tensor got its dtype, and how."""

from typing import Literal, NamedTuple

import torch

from ampsuite.compat import frameworks
from ampsuite.compat.tensors import SIXTEEN_BIT, dtype_name
from ampsuite.diagnose.doctor.checks.replay import CASTS
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import WatchedRun

_MOST_LINKS = 3


class DtypeSource(NamedTuple):
    kind: Literal["weight", "autocast", "cast", "made", "unseen"]
    story: str  # completes "`x` is fp16: ..."


def dtype_source(
    run: WatchedRun, lineage: Lineage, tensor: torch.Tensor, user: Op | None = None
) -> DtypeSource:
    """Follows the tensor back through the ops that only passed its dtype on."""
    links: list[str] = []
    start = tensor
    while not isinstance(tensor, torch.nn.Parameter) and (op := lineage.maker(tensor, user)):
        floats = [each for each in op.inputs if each.is_floating_point()]
        donor = next((each for each in floats if each.dtype is tensor.dtype), None)
        if decided := _decided_by(op, tensor, floats, donor):
            return decided._replace(story=_chain(links, decided.story))
        assert donor is not None
        if not op.in_place and any(each.element_size() < donor.element_size() for each in floats):
            links.append(f"{_told(op)} promoted it, to match an operand")
        elif op.name.endswith("_like") or op.name.startswith("new_"):
            links.append(f"{_told(op)} copied the dtype of a tensor")
        tensor, user = donor, op
    kind, story = _at_rest(run, tensor)
    if tensor is not start and (name := run.name_of(tensor)).startswith("`"):
        story = f"the dtype comes from {name}, and {story}"
    return DtypeSource(kind, _chain(links, story))


def _chain(links: list[str], last: str) -> str:
    return "; before that, ".join([*list(dict.fromkeys(links))[:_MOST_LINKS], last])


def _told(op: Op) -> str:
    return f"`{op.name}` at {op.site}"


def _decided_by(
    op: Op, tensor: torch.Tensor, floats: list[torch.Tensor], donor: torch.Tensor | None
) -> DtypeSource | None:
    if op.in_place and donor is not None:
        return None
    dtype = dtype_name(tensor.dtype)
    is_named = any(isinstance(each, torch.dtype) for each in (*op.args, *op.kwargs.values()))
    if op.name in CASTS and op.operands[0].dtype is not tensor.dtype:
        return DtypeSource("cast", f"{_told(op)} cast it from {dtype_name(op.operands[0].dtype)}")
    if op.name not in CASTS and (is_named or not floats):
        how = "as asked" if is_named else "by default, for want of a `dtype`"
        return DtypeSource("made", f"{_told(op)} made it in {dtype}, {how}")
    is_narrowed = tensor.dtype in SIXTEEN_BIT and any(
        each.dtype is not tensor.dtype and each.dim() for each in floats
    )
    if op.function is None and (donor is None or is_narrowed):
        return DtypeSource("autocast", f"{_told(op)} returned {dtype}")
    if donor is None or (is_narrowed and op.name not in CASTS):
        return DtypeSource("autocast", f"autocast ran {_told(op)} in {dtype}")
    return None


def _at_rest(run: WatchedRun, tensor: torch.Tensor) -> DtypeSource:
    """For a tensor that no recorded op has made."""
    known = run.provenance.get(id(tensor)) if isinstance(tensor, torch.nn.Parameter) else None
    if known and known.cast_at:
        return DtypeSource("weight", f"it was cast at {known.cast_at}")
    is_weight = isinstance(tensor, torch.nn.Parameter) or run.name_of(tensor).startswith("`")
    policies = (each for model in run.models() for each in frameworks.policies(model))
    if is_weight and (library := next((k for k, v in policies if v is tensor.dtype), None)):
        return DtypeSource("weight", f"{library}'s mixed-precision policy cast it")
    if known and known.born:
        return DtypeSource("weight", f"it was made so at {known.born[0]}, and never cast")
    if is_weight:
        is_left = tensor.dtype not in SIXTEEN_BIT and not tensor.requires_grad
        return DtypeSource("made" if is_left else "weight", "the model holds it so")
    return DtypeSource("unseen", "it was made before the ops that were kept, or unseen")
