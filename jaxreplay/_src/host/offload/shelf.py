"""What every place for frames has in common."""

import abc

import numpy as np

from jaxreplay._src.episodes.state import outlived_error
from jaxreplay._src.host.lock import Lock
from jaxreplay._src.host.signals import HeldSignals


class Shelf[ChunkT](abc.ABC):
    """The frames of one leaf, as bytes under integer keys.

    Room is taken and freed in chunks of `chunk_frames` consecutive keys. One thread at a time may
    write, while any number read.
    """

    def __init__(self, frame_bytes: int, chunk_frames: int) -> None:
        self.frame_bytes, self.chunk_frames = frame_bytes, chunk_frames
        self._chunks: dict[int, ChunkT] = {}
        # XLA's threads take this lock, so its holder must never wait for a JAX call.
        self._lock = Lock()

    def put(self, key: int, frame: bytes) -> None:
        chunk, position = divmod(key, self.chunk_frames)
        if chunk not in self._chunks:
            self._chunks[chunk] = self._new_chunk()
        self._write(self._chunks[chunk], position, frame)

    def read(self, keys: np.ndarray) -> np.ndarray:
        """The frames as `uint8[len(keys), frame_bytes]`."""
        numbers, positions = np.divmod(keys, self.chunk_frames)
        # A signal's handler that drew a batch now would disturb the decompressor.
        with HeldSignals(but_ctrl_c=True), self._lock:
            try:
                chunks = [self._chunks[number] for number in numbers.tolist()]
            except KeyError:
                raise outlived_error() from None
            return self._read(chunks, positions)

    def drop(self, chunk: int) -> None:
        """Frees a chunk, if it exists."""
        with self._lock:
            if chunk in self._chunks:
                self._free(self._chunks.pop(chunk))

    def close(self) -> None:
        with self._lock:
            self._chunks.clear()

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def _new_chunk(self) -> ChunkT: ...

    @abc.abstractmethod
    def _write(self, chunk: ChunkT, position: int, frame: bytes) -> None: ...

    @abc.abstractmethod
    def _read(self, chunks: list[ChunkT], positions: np.ndarray) -> np.ndarray: ...

    def _free(self, chunk: ChunkT) -> None:  # noqa: B027
        """For room that Python does not free by itself."""
