"""Reads and writes an npz file's arrays by rows, where NumPy would hold each one whole."""

import functools
import math
import os
import pathlib
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np

from jaxreplay._src.contents.tables import Blocks

Path = str | os.PathLike[str]

_BEST_DEFLATE_RATIO = 1032
# pathlib turns "gs://" into "gs:/". A scheme of one letter is a Windows drive.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.:-]+:/")


class StoredArray:
    """Read it in increasing order: a compressed file cannot seek, and the end has the checksum."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        np.lib.format.read_magic(file)
        self.shape, self._by_column, self.dtype = np.lib.format.read_array_header_1_0(file)
        self._file, self._start = file, file.tell()
        declared = self._start + math.prod(self.shape) * self.dtype.itemsize
        if declared != size and not self.dtype.hasobject:
            raise zipfile.BadZipFile(f"{file.name} declares {declared:,} bytes, but has {size:,}")

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._by_column:
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + start * row_bytes)
        values = np.frombuffer(self._file.read((stop - start) * row_bytes), self.dtype)
        return values.reshape(stop - start, *self.shape[1:])

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        self._file.seek(0)
        return np.lib.format.read_array(self._file)


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The arrays by name. Damage raises `ValueError`, also where it shows only while reading."""
    with local_file(path).open("rb") as file, ExitStack() as members:
        try:
            yield _open_members(file, members)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(
                f"{path} is not a whole npz file ({error}). It is cut short, damaged or in another "
                "format."
            ) from error


def _open_members(file: IO[bytes], members: ExitStack) -> dict[str, StoredArray]:
    try:
        archive = members.enter_context(zipfile.ZipFile(file))
        least = sum(
            info.file_size // (_BEST_DEFLATE_RATIO if info.compress_type else 1)
            for info in archive.infolist()
        )
        if least > os.fstat(file.fileno()).st_size:
            raise zipfile.BadZipFile(f"it declares {least:,} bytes or more, but has fewer")
        return {
            info.filename.removesuffix(".npy"): StoredArray(
                members.enter_context(archive.open(info)), info.file_size
            )
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }
    except Exception as error:  # A damaged header can trip either parser in almost any way.
        raise zipfile.BadZipFile(error) from error


def write_npz(path: Path, arrays: Mapping[str, Blocks]) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, (shape, dtype, blocks) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(block.ravel().view(np.uint8).data)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once all of it is on disk."""
    target = local_file(path).resolve()
    # A rename ignores the old file's permissions, and `os.access` lets root write anything.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"{path} is read-only. Make it writable, or pass another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def local_path(path: Path) -> str:
    """`path` with `~` expanded. It must be no URL."""
    text = os.path.expanduser(os.fsdecode(path))
    if _URL.match(text):
        raise ValueError(
            f"{text} is a URL, but only local files are read and written. Pass a local path, and "
            "copy the file to or from there with your storage's own tool."
        )
    return text


def local_file(path: Path) -> pathlib.Path:
    """`path`, which must name a regular file or one that does not exist yet."""
    text = local_path(path)
    file = pathlib.Path(text)
    if os.path.basename(text) in ("", ".", "..") or file.is_dir():
        raise IsADirectoryError(f"{text!r} is a folder's path. Pass the path of a file in it.")
    if file.exists() and not file.is_file():
        raise OSError(f"{text} is a pipe, socket or device. Pass the path of a regular file.")
    return file
