"""Versioned safetensors files, written atomically."""

import json
import os
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

VERSION = 1
PathLike = str | os.PathLike


def write(
    path: PathLike, kind: str, arrays: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    """Write the arrays that are not `None`, under a header of the kind and settings."""
    tensors = {k: np.asarray(a, order="C") for k, a in arrays.items() if a is not None}
    header = {
        "format": f"sobolev.{kind}",
        "version": str(VERSION),
        "settings": json.dumps(settings),
    }
    replace(path, safetensors.numpy.save(tensors, header))


def replace(path: PathLike, content: bytes) -> None:
    """Replace `path` only once the new file is whole."""
    path = pathlib.Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: make its folder first.")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = pathlib.Path(folder, path.name)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def read(path: PathLike, *kinds: str) -> tuple[str, dict[str, np.ndarray], dict]:
    """The kind, arrays and settings of a file, which must be of one of `kinds`."""
    with open(path, "rb") as raw:
        start = raw.read(9)
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = file.metadata() or {}
            kind = _check_header(path, header, kinds)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        # The format opens with an eight-byte length, and then a JSON object.
        if len(start) < 9 or start[8:] == b"{":
            message = f"{path} is truncated or damaged. Copy or save it again."
        else:
            message = f"{path} is another program's file, not a sobolev file."
        raise ValueError(message) from error
    return kind, arrays, json.loads(header["settings"])


def _check_header(path: PathLike, header: dict[str, str], kinds: tuple) -> str:
    program, _, kind = header.get("format", "").partition(".")
    if program != "sobolev":
        raise ValueError(f"{path} is another program's file, not a sobolev file.")
    if int(header["version"]) > VERSION:
        raise ValueError(
            f"{path} has the newer format version {header['version']}, and this "
            f"release reads up to version {VERSION}. Upgrade sketchops."
        )
    if kind not in kinds:
        raise ValueError(f"{path} holds a {kind}, not a {' or a '.join(kinds)}.")
    return kind
