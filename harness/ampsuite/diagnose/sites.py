"""Finds the line of the user's own code at which something happened.

A file belongs to the user, to a library (any other installed package), to torch, or to ampsuite's
own wrappers. The doctor reports the user's innermost line. The audit accepts a library's too, since
that is where a pretrained model's code is.
"""

import contextlib
import functools
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]
_OURS = (_PACKAGE / "diagnose", _PACKAGE / "compat")
# Under `python -m`, these run the user's code and are not part of it.
_RUNNERS = {"pytest", "unittest", "ipykernel_launcher", "IPython", "ampsuite", "accelerate", "pdb"}


class Site(NamedTuple):
    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


UNKNOWN = Site("<unknown>", 0)


def here() -> Site:
    """The innermost line of the user's on the stack; failing that, of a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if is_users(code.co_filename):
            return Site(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    in_libraries = (site for site in _sites(sys._getframe(1)) if _is_librarys(site.file))
    return next(in_libraries, UNKNOWN)


def stack() -> tuple[Site, ...]:
    """The user's lines on the stack, the innermost first."""
    return tuple(site for site in _sites(sys._getframe(1)) if is_users(site.file)) or (here(),)


def outside_torch(error: BaseException | None = None) -> Site:
    """The innermost line of the user's or a library's, on the stack or in the error's traceback."""
    found: Iterable[Site] = _sites(sys._getframe(1))
    if error is not None:
        found = [of_frame(*each) for each in traceback.walk_tb(error.__traceback__)][::-1]
    return next((site for site in found if _is_outside_torch(site.file)), UNKNOWN)


def _is_outside_torch(file: str) -> bool:
    return is_users(file) or (_folder_of(file) == "other" and file != contextlib.__file__)


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames that an error has left and has yet to, each with its line, the innermost first."""
    left = reversed(list(traceback.walk_tb(error.__traceback__)))
    frames = dict(left)
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        frames.setdefault(frame, line)
    return [(frame, line) for frame, line in frames.items() if not _is_ours(frame)]


def _is_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_relay = frame.f_code.co_name == "handle_torch_function"
    return is_relay or (_folder_of(file) == "ours" and not is_users(file))


def of_frame(frame: FrameType, line: int) -> Site:
    return Site(frame.f_code.co_filename, line, frame.f_code.co_name)


def called_by_user() -> bool:
    """Whether the nearest caller outside torch is the user, and not a library."""
    for site in _sites(sys._getframe(1)):
        if is_users(site.file) or _is_librarys(site.file):
            return is_users(site.file)
    return False


def called_from_outside_torch() -> bool:
    """Whether the direct caller is the user or a library, and not torch itself."""
    folders = (_folder_of(site.file) for site in _sites(sys._getframe(1)))
    return next((each for each in folders if each != "ours"), None) != "torch"


@functools.lru_cache(maxsize=8192)
def _folder_of(filename: str) -> Literal["ours", "torch", "other"]:
    path = Path(filename).resolve()
    if filename.startswith("<") or _under(path, _OURS):
        return "ours"
    return "torch" if _under(path, _torch_folders()) else "other"


def of_error(error: BaseException) -> Site:
    """The user's innermost line that led to the error."""
    sites = (of_frame(*each) for each in frames_of(error))
    return next((site for site in sites if is_users(site.file)), None) or here()


def of_function(function: object) -> Site | None:
    """The first line of a function, if it is the user's."""
    code = _code_of(function)
    if code is None or not is_users(code.co_filename):
        return None
    return Site(code.co_filename, code.co_firstlineno, code.co_name)


def lies_in(site: Site, *functions: object) -> bool:
    """Whether the line is in the body of one of these functions."""
    codes = (code for code in map(_code_of, functions) if code and code.co_filename == site.file)
    return any(line == site.line for code in codes for _, _, line in code.co_lines())


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def _sites(frame: FrameType | None) -> Iterator[Site]:
    while frame is not None:
        yield Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back


@functools.lru_cache(maxsize=8192)
def is_users(filename: str) -> bool:
    """Whether the file is outside torch, the standard library and installed packages."""
    if filename.startswith("<"):
        return filename.startswith(
            ("<string", "<stdin", "<ipython", "<python-input", "<cell", "<console")
        )
    path = Path(filename).resolve()
    if _under(path, _OURS) or _under(path, _torch_folders()):
        return False
    if _is_main_package(path) or _under(path, (_PACKAGE / "cases",)):
        return True
    if {"site-packages", "dist-packages"} & set(path.parts) or "torchinductor" in filename:
        return False
    return not _under(path, (_standard_library(), *_install_folders(tuple(sys.path))))


@functools.lru_cache(maxsize=8192)
def _is_librarys(filename: str) -> bool:
    if filename.startswith("<") or is_users(filename):
        return False
    path = Path(filename).resolve()
    installed = "site-packages" in path.parts or not _under(path, (_standard_library(),))
    return installed and not _under(path, (*_OURS, *_torch_folders()))


def _is_main_package(path: Path) -> bool:
    """`python -m package.train` is the user's code, wherever it is installed."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec is None or not spec.origin or spec.name.split(".")[0] in _RUNNERS:
        return False
    main = Path(spec.origin).resolve()
    depth = spec.name.count(".")
    return path.is_relative_to(main.parents[depth - 1]) if depth else path == main


def _under(path: Path, folders: tuple[Path, ...]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _torch_folders() -> tuple[Path, ...]:
    file = getattr(sys.modules.get("torch"), "__file__", None)
    return (Path(file).resolve().parent,) if file else ()


@functools.cache
def _standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib")).resolve()


@functools.lru_cache(maxsize=4)
def _install_folders(search_path: tuple[str, ...]) -> tuple[Path, ...]:
    """Folders that pip has filled, as with --target. The first entry is the script's own."""
    folders = (Path(entry).resolve() for entry in search_path[1:] if entry)
    return tuple(folder for folder in folders if any(folder.glob("*.dist-info")))
