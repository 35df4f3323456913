"""fastlin's files: safetensors with one JSON header, written atomically. Nothing is unpickled."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ._digest import digest
from ._errors import FastlinError

FORMAT = 1
PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FastlinError(f"A file's path must be a string or a Path, not {path!r}.")
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise FastlinError(
            f"Cannot write {path}. Name a file in a folder that exists and is writable."
        )
    return target


def write(path: PathLike, kind: str, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    target = check_writable(path)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    header = {"format": FORMAT, "kind": kind, "digest": _digest(tensors), **header}
    try:
        save_file(tensors, partial, {"fastlin": json.dumps(header)})
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    except (OSError, SafetensorError) as error:
        raise FastlinError(
            f"Cannot write {path}: {error}. Any earlier file there is intact."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors, on the CPU. They may be mapped from the file."""
    try:
        with safe_open(os.fspath(path), "pt") as file:
            header = json.loads((file.metadata() or {})["fastlin"])
            version, found = int(header["format"]), header["kind"]
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except OSError as error:
        raise FastlinError(f"Cannot read {path}: {error}. Check the path.") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FastlinError(
            f"{path} is truncated or damaged, or is not a fastlin file ({error}). Copy or save it again."
        ) from error
    if version > FORMAT:
        raise FastlinError(
            f"{path} is in format {version}, and this fastlin reads formats up to {FORMAT}. Upgrade fastlin."
        )
    if found != kind:
        raise FastlinError(
            f"{path} holds a {found}, not a {kind}. A checkpoint goes to fit(checkpoint=...), and a "
            "posterior to fastlin.load."
        )
    if header.get("digest") != _digest(tensors):
        raise FastlinError(
            f"{path} is damaged: its contents fail their checksum. Copy or save it again."
        )
    return header, tensors


def _digest(tensors: dict[str, Tensor]) -> str:
    return digest(tensors[name] for name in sorted(tensors))
