"""Starts the doctor in a Python process at the moment that it imports torch.

`ampsuite doctor` puts this folder on PYTHONPATH. So Python itself runs the script, torch is
imported when the script says, and ranks that the script starts are watched as well.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def _start() -> None:
    from pathlib import Path

    folder = Path(os.environ["AMPSUITE_DOCTOR_REPORTS"])
    try:
        if "ampsuite" not in sys.modules:
            # By location: what lies beside the package must not shadow the user's own packages.
            init = Path(__file__).resolve().parents[3] / "__init__.py"
            _load(importlib.util.spec_from_file_location("ampsuite", init))
        from ampsuite.diagnose.doctor.session import Reporter, emulate_cuda

        if os.environ.get("AMPSUITE_DOCTOR_EMULATES_CUDA"):
            emulate_cuda(folder)
        Reporter(folder, int(os.environ.get("AMPSUITE_DOCTOR_MAX_STEPS", 0)) or None)
    except Exception as error:
        if folder.is_dir():
            (folder / "failed.txt").write_text(repr(error), encoding="utf-8")


def _load(spec: ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


class _AfterTorch:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            sys.meta_path.remove(self)
            _start()

        vars(loader)["exec_module"] = exec_module
        return spec


def _step_aside() -> None:
    """Leaves sys.path, and runs the sitecustomize that this one has hidden."""
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != here]
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize"))


if "AMPSUITE_DOCTOR_REPORTS" in os.environ:
    sys.meta_path.insert(0, _AfterTorch())
_step_aside()
