"""Reading an npz file's arrays by rows, where `numpy.load` would unpack each one whole."""

import functools
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np


class _StoredArray:
    """Slices are cheap in increasing order, since a compressed file cannot seek back."""

    def __init__(self, file: IO[bytes]) -> None:
        np.lib.format.read_magic(file)
        self.shape, self._by_column, self.dtype = np.lib.format.read_array_header_1_0(file)
        self._file, self._start = file, file.tell()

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
def open_npz(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive, ExitStack() as files:
            yield {
                name.removesuffix(".npy"): _StoredArray(files.enter_context(archive.open(name)))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole npz file ({error}). Fetch it again.") from error
