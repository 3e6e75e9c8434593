"""`ampsuite run`: pytest on the packaged cases, untouched by the folder that it starts in."""

import os

import pytest

from ampsuite.common.paths import cases_root


def run_cases(arguments: list[str]) -> int:
    """0 if all is as expected, 1 on a finding, and 2 otherwise."""
    status = pytest.main(
        [
            *("-p", "ampsuite.runner.plugin", "-p", "no:cacheprovider", "--noconftest"),
            *("-c", os.devnull, f"--rootdir={cases_root().parent}"),
            *("-o", "ampsuite_installed=true", "-n", "auto", "--no-header"),
            "--assert=plain",  # or pytest warns that it is too late to rewrite this package
            *arguments,
        ]
    )
    return int(status) if status in (0, 1) else 2
