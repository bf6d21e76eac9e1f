"""Frames in a file that is mapped into memory."""

import dataclasses
import os
import pathlib
import tempfile
import weakref
from typing import IO

import numpy as np

from jaxreplay._src.files.npz import Path, local_path
from jaxreplay._src.host.offload.shelf import Shelf


@dataclasses.dataclass(frozen=True)
class OnDisk:
    """Keeps a `Buffer`'s observation leaves of 1 KB or more in memory-mapped files.

    The files have no names, so the system frees them when the buffer is closed or its process is
    killed, and the folder is left empty. To keep what a buffer holds, `save` it.

    Args:
        folder: A local folder that is empty or missing, and that no other live buffer uses.

    Examples:
        >>> import tempfile, numpy as np, jaxreplay as jrp
        >>> frame = np.zeros((64, 64, 3), np.uint8)
        >>> step = jrp.Step(frame, 0, 0.0, frame + 1, False, False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with jrp.Buffer(step, capacity=100, offload=jrp.OnDisk(folder)) as buffer:
        ...         buffer.add(step)
        ...         buffer.sample(2).next_obs.shape
        (2, 64, 64, 3)
    """

    folder: Path

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"OnDisk takes the path of a folder, got {self.folder!r}.")


class Folder:
    """A folder that one buffer has to itself, until `release` or the end of its process."""

    def __init__(self, path: Path) -> None:
        import fcntl  # Windows lacks it, and must still be able to import jaxreplay.

        self.path = pathlib.Path(local_path(path)).absolute()
        remedy = "Give OnDisk a folder of its own, which need not exist yet."
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise FileExistsError(f"{self.path} is a file or holds files. {remedy}")
        self.path.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDONLY)
        self.release = weakref.finalize(self, _unlock, self._descriptor, os.getpid())
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"Another buffer uses {self.path}. {remedy} Or close() that buffer first."
            ) from None


def _unlock(descriptor: int, owner: int) -> None:
    import fcntl

    # Forked env workers share the lock, so closing our descriptor would not end it.
    if os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _empty(file: IO[bytes], owner: int) -> None:
    # Forked env workers would otherwise keep its blocks.
    if os.getpid() == owner:
        file.truncate(0)
    file.close()


class DiskShelf(Shelf[int]):
    """A chunk is the row of the file at which it starts."""

    def __init__(self, frame_bytes: int, chunk_frames: int, folder: pathlib.Path) -> None:
        super().__init__(frame_bytes, chunk_frames)
        self._folder, self._file = folder, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._close = weakref.finalize(self, _empty, self._file, os.getpid())
        self._close.atexit = False  # A user's own exit handler may still save the buffer.
        self._rows = np.empty((0, frame_bytes), np.uint8)
        self._unused: list[int] = []

    @property
    def nbytes(self) -> int:
        return len(self._chunks) * self.chunk_frames * self.frame_bytes

    def put(self, key: int, frame: bytes) -> None:
        try:
            super().put(key, frame)
        except OSError as error:
            raise OSError(
                error.errno,
                f"A frame could not be written to {self._folder} ({error.strerror}), so nothing "
                "of this call was added. Free some room there, or lower the capacity.",
            ) from error

    def close(self) -> None:
        super().close()
        self._rows = np.empty((0, self.frame_bytes), np.uint8)
        self._close()

    def _new_chunk(self) -> int:
        if not self._unused:
            # The file grows by an eighth, as a hole, so that it is seldom mapped anew.
            old, step = len(self._rows), self.chunk_frames
            shape = (old + (old // step // 8 + 1) * step, self.frame_bytes)
            self._file.truncate(shape[0] * shape[1])
            self._rows = np.asarray(np.memmap(self._file, np.uint8, "r", shape=shape))
            self._unused = list(reversed(range(old, shape[0], step)))
        return self._unused.pop()

    def _write(self, chunk: int, position: int, frame: bytes) -> None:
        # On a full disk this raises, where a write through the mapping would crash the process.
        start, done = (chunk + position) * self.frame_bytes, 0
        while done < len(frame):
            done += os.pwrite(self._file.fileno(), frame[done:], start + done)

    def _read(self, chunks: list[int], positions: np.ndarray) -> np.ndarray:
        return self._rows.take(np.array(chunks, np.int64) + positions, axis=0)

    def _free(self, chunk: int) -> None:
        self._unused.append(chunk)
