"""fastlin's files: safetensors with one JSON header, written atomically. Nothing is unpickled."""

import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .checksum import checksum
from .digest import digest, entries_of
from .errors import FastlinError

#: The format that is written. Earlier ones are still read.
FORMAT = 3
PathLike = str | os.PathLike[str]
#: A file's JSON header and its tensors; and a function that copies one to the model's device.
Json = dict[str, Any]
Tensors = dict[str, Tensor]
Placed = Callable[[Tensor], Tensor]
#: The dtypes that a file may hold, with their names in safetensors.
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def check_type(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise FastlinError(f"A file's path must be a string or a Path, not {path!r}.")


def check_writable(path: PathLike) -> Path:
    check_type(path)
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise FastlinError(
            f"Cannot write {path}. Name a file in a folder that exists and is writable."
        )
    return target


@contextmanager
def replacing(path: PathLike, failure: type[Exception] = OSError) -> Iterator[Path]:
    """A file to write. Whatever happens, `path` holds either its old contents or all of the new.

    `failure` is what the writer raises, besides OSError, when it cannot write.
    """
    target = check_writable(path)
    folder = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    partial = folder / target.name
    try:
        folder.mkdir()
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    except (OSError, failure) as error:
        raise FastlinError(
            f"Cannot write {path}: {error}. Any earlier file there is intact."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write(path: PathLike, kind: str, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    text = json.dumps({"format": FORMAT, "kind": kind, **header})
    with replacing(path) as partial:
        _save(tensors, partial, {"fastlin": text, "digest": _digest(text, tensors)})


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write a safetensors file, a piece at a time.

    The library's own writer refuses padded rows, and first copies all of a GPU's to the host.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # all aligned
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        t = tensors[name]
        span = end, (end := end + t.nbytes)
        table[name] = {"dtype": _DTYPES[t.dtype], "shape": t.shape, "data_offsets": span}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(entries_of(tensors[name].detach()))


def remove_unfinished(target: Path) -> None:
    """Remove what a process that was killed while writing `target` left beside it."""
    for folder in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def read(path: PathLike, *kinds: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors, on the CPU. They may be mapped from the file."""
    check_type(path)
    try:
        with safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata["fastlin"])
            if header["format"] > FORMAT:
                raise FastlinError(
                    f"{path} is in format {header['format']}, and this fastlin reads formats up "
                    f"to {FORMAT}. Upgrade fastlin."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except OSError as error:
        raise FastlinError(f"Cannot read {path}: {error}. Check the path.") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FastlinError(
            f"{path} cannot be read here ({error}). If train(save_weights=...) wrote it, pass it "
            "to the drop-in's pre_load. Otherwise it is not a fastlin file, or is truncated or "
            "damaged: copy or save it again."
        ) from error
    summary = _checksum if header["format"] == 1 else _digest
    if metadata.get("digest") != summary(metadata["fastlin"], tensors):
        raise FastlinError(
            f"{path} is damaged: its contents fail their checksum. Copy or save it again."
        )
    if header["kind"] not in kinds:
        raise FastlinError(
            f"{path} holds a {header['kind']}, not a {kinds[0]}. A checkpoint goes to "
            "fit(checkpoint=...), and a posterior or a guard to fastlin.load."
        )
    return header, tensors


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    return digest([header, sorted(tensors.items())])


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    contents = checksum(tensors[name] for name in sorted(tensors))
    return hashlib.sha256(f"{header} {sorted(tensors)} {contents}".encode()).hexdigest()
