"""Carries pip's index and TLS settings over to uv, which does not read them."""

import configparser
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


def with_pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables, with pip's settings added wherever uv has none of its own."""
    pip = _pip_settings(variables)
    added = {
        "SSL_CERT_FILE": pip.get("cert") or variables.get("REQUESTS_CA_BUNDLE"),
        "SSL_CLIENT_CERT": pip.get("client-cert"),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
    }
    if not _uv_has_an_index(variables):
        added["UV_DEFAULT_INDEX"] = pip.get("index-url")
    return {name: value for name, value in added.items() if value} | dict(variables)


def _pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    chosen = variables.get("PIP_CONFIG_FILE")
    files = [
        Path("/etc/xdg/pip/pip.conf"),
        Path("/etc/pip.conf"),
        Path.home() / ".pip/pip.conf",
        _configuration_home(variables) / "pip/pip.conf",
        *([Path(chosen)] if chosen else []),
    ]
    parser = configparser.RawConfigParser(strict=False)
    for file in [] if chosen == os.devnull else files:
        with contextlib.suppress(configparser.Error, UnicodeError):  # pip's to complain about
            parser.read(file, encoding="utf-8-sig")
    pairs = [
        pair for name in ("global", "install") if name in parser for pair in parser.items(name)
    ]
    pairs += [(name[4:], value) for name, value in variables.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs}


def _uv_has_an_index(variables: Mapping[str, str]) -> bool:
    if any(variables.get(name) for name in _UV_INDEX_VARIABLES):
        return True
    chosen = variables.get("UV_CONFIG_FILE")
    usual = [_configuration_home(variables) / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    files = [Path(chosen)] if chosen else usual
    return any(file.is_file() and b"index" in file.read_bytes() for file in files)


def _configuration_home(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("XDG_CONFIG_HOME") or Path.home() / ".config")
