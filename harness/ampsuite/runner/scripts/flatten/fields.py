"""Writes the fields of `run`, and the answers of `compat`, as the constants that they are."""

import ast
import functools
from collections import Counter
from types import ModuleType

from packaging.version import Version

from ampsuite.case.run import DTYPES
from ampsuite.runner.scripts.flatten import stand_ins
from ampsuite.runner.scripts.flatten.classes import Specialiser
from ampsuite.runner.scripts.flatten.inlining import Callee
from ampsuite.runner.scripts.flatten.nodes import dotted, load, store
from ampsuite.runner.scripts.flatten.rewriting import RUN, Scope
from ampsuite.runner.scripts.flatten.setting import CPU_SCALER, Setting
from ampsuite.runner.scripts.flatten.source import (
    CannotFlattenError,
    Definition,
    Imported,
    is_ours,
    parsed,
)

# What `compat` asks torch for with `hasattr`, and the first release that has it.
_SINCE = {
    "func": "2.0",
    "GradScaler": CPU_SCALER,
    "get_autocast_dtype": "2.4",
    "custom_fwd": "2.4",
    "custom_bwd": "2.4",
}
_CLEARER_BY_NAME = ("relative_error", "on_fake_cuda", "without_asserts")
_COMPAT = "ampsuite.compat.api"


class VariesError(Exception):
    """A field of `run` was taken for a constant, and the form changes it as it goes."""


@functools.cache
def _template(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class FieldFolder(Specialiser):
    def __init__(
        self, references: Counter[Definition], setting: Setting, varying: set[str]
    ) -> None:
        super().__init__(references)
        self.setting, self.varying = setting, varying
        self.needs_release = "0"  # the first that has every name which the script uses
        known: dict[str, str | int] = {
            "variant": setting.variant,
            "steps": setting.steps,
            "seed": 0,
        }
        untimed: dict[str, bool | None] = {"full_size": False, "timed": False, "batch_size": None}
        self.fields: dict[str, ast.expr] = {
            k: ast.Constant(v) for k, v in (known | untimed).items()
        }
        self.rank = load(self.variable("rank")) if setting.ranks else None
        self._changed: set[str] = set()
        self._read_later: set[str] = set()

    def plain(self, template: str, /, **parts: ast.expr) -> ast.expr:
        """An expression, whose other names are those of `stand_ins`."""
        return self.expression(_template(template), Scope(stand_ins, {"run": load(RUN), **parts}))

    def has(self, release: str) -> bool:
        return Version(self.setting.release) >= Version(release)

    def prologue(self) -> list[ast.stmt]:
        device = repr(self.setting.device) if self.setting.device else None
        old_dtype = "torch.float16 if run.device == 'cuda' else torch.bfloat16"
        first = {
            "device": device or "'cuda' if torch.cuda.is_available() else 'cpu'",
            "dtype": "torch.float16" if self.has(CPU_SCALER) else old_dtype,
            "scaling": "True",
        }
        if self.setting.precision in ("bf16", "fp32"):
            first |= {"dtype": str(DTYPES[self.setting.precision]), "scaling": "False"}
        with self.nested(branch=False) as written:
            for name, template in first.items():
                value = self.fields[name] = self.plain(template)
                if name == "device" or name in self.varying or not self.is_static(value):
                    variable = self.variable(name, once=name not in self.varying)
                    self.out.append(ast.Assign([store(variable)], value))
                    self.fields[name] = load(variable)
        return written

    def attribute(self, node: ast.Attribute, scope: Scope) -> ast.expr:
        made = super().attribute(node, scope)
        match made:
            case ast.Attribute(ast.Name(owner), "autocast") if owner == RUN:
                return self.plain("functools.partial(torch.autocast, run.device, dtype=run.dtype)")
            case ast.Attribute(ast.Name(owner), name, ast.Load()) if owner == RUN:
                if self.functions:
                    self._read_later.add(name)
                    self._refuse_a_stale_constant(name)
                return self.fields.get(name, made)
        return made

    def _refuse_a_stale_constant(self, name: str) -> None:
        if name in self._changed & self._read_later - self.varying:
            raise VariesError(name)

    def set_field(self, name: str, value: ast.expr) -> None:
        if name == "emulated":
            return
        if name not in ("device", "dtype", "scaling") or self.functions:
            raise CannotFlattenError(f"run.{name} is assigned")
        if name in self.varying:
            self.out.append(ast.Assign([store(dotted(self.fields[name]))], value))
        elif self.branches or name == "device" or not self.is_static(value):
            raise VariesError(name)
        else:
            self.fields[name] = value
            self._changed.add(name)
            self._refuse_a_stale_constant(name)

    def bind(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        if isinstance(target, ast.Attribute) and dotted(target.value) == RUN:
            self.set_field(target.attr, value)
        else:
            super().bind(target, value, scope)

    def expression(self, node: ast.expr, scope: Scope) -> ast.expr:
        made = super().expression(node, scope)
        if isinstance(made, ast.Compare) and self.setting.device and "device" not in self.varying:
            match made:
                case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(other)]):
                    if dotted(left) == dotted(self.fields["device"]):
                        return ast.Constant(
                            (self.setting.device == other) == isinstance(op, ast.Eq)
                        )
        return made

    def link(self, found: Definition | Imported | ModuleType | None) -> ast.expr | None:
        if isinstance(found, Definition) and is_ours(found.module.__name__):
            if found.name == "Run":
                raise CannotFlattenError("the class Run is used")
            stand_in = parsed(stand_ins).names.get(found.name)
            found = stand_in if isinstance(stand_in, Definition) else found
        return super().link(found)

    def callee(self, function: ast.expr) -> Callee | None:
        found = super().callee(function)
        if found and found.scope.module.__name__ in (_COMPAT, "ampsuite.models.toy"):
            return Callee(found.node, found.scope, 1)  # a line or two is all that is left of each
        return found

    def call(self, node: ast.Call, scope: Scope, target: ast.expr | None = None) -> ast.expr | None:
        match node:
            case ast.Call(ast.Name("hasattr"), [_, ast.Constant(str() as name)]):
                if scope.module.__name__ == _COMPAT:
                    if self.has(_SINCE[name]):
                        self.needs_release = max(self.needs_release, _SINCE[name], key=Version)
                    return ast.Constant(self.has(_SINCE[name]))
        return super().call(node, scope, target)

    def harness_function(self, function: ast.expr) -> str:
        found = self.definitions.get(dotted(function))
        return found.name if found and is_ours(found.module.__name__) else ""

    def finish_call(
        self, call: ast.Call, under_way: bool, target: ast.expr | None
    ) -> ast.expr | None:
        if self.rank and not self.functions and dotted(call.func) == "torch.distributed.get_rank":
            return call if call.args or call.keywords else self.rank
        match self.harness_function(call.func), call.args:
            case "at_least", [ast.Constant(str() as release)]:
                return ast.Constant(self.has(release))
            case "needs_shim", [device]:
                old = not self.has(CPU_SCALER)
                return self.plain("device == 'cpu'", device=device) if old else ast.Constant(False)
            case "in_ranks", []:
                return ast.Constant(self.setting.ranks)
            case name, _ if name in _CLEARER_BY_NAME:
                self.under_way = True
                return call
        return super().finish_call(call, under_way, target)
