"""Replacing attributes, and putting them back."""

import sys
import types

import pytest

from ampsuite.compat.patching import Patches


class Base:
    def inherited(self):
        return "inherited"


class Owner(Base):
    def own(self):
        return "own"

    @staticmethod
    def static():
        return "static"


@pytest.mark.parametrize("name", ["own", "inherited", "static"])
def test_a_wrapped_method_is_restored_exactly(name):
    before = dict(vars(Owner))
    with Patches() as patches:
        patches.wrap(Owner, name, lambda original, *args: original(*args).upper())
        assert getattr(Owner(), name)() == name.upper()
    assert vars(Owner) == before


def test_a_name_that_this_release_lacks_is_not_added():
    with Patches() as patches:
        patches.replace(Owner, "missing", 1)
        assert patches.wrap(Owner, "missing", lambda original: 1) is None
        assert not hasattr(Owner, "missing")


@pytest.mark.parametrize(("keep", "left"), [(True, "theirs"), (False, "original")])
def test_a_later_replacement_stays_only_on_request(keep, left):
    owner = types.SimpleNamespace(value="original")
    with Patches() as patches:
        patches.replace(owner, "value", "ours", keep_if_wrapped=keep)
        owner.value = "theirs"
    assert owner.value == left


def test_a_function_that_was_imported_by_name_is_rebound(monkeypatch):
    library, script = types.SimpleNamespace(one=lambda: 1), types.ModuleType("script")
    script.one = original = library.one
    monkeypatch.setitem(sys.modules, "script", script)
    with Patches() as patches:
        patches.rebind_imports([patches.wrap(library, "one", lambda original: original() + 1)])
        assert script.one() == 2
    assert script.one is library.one is original
