"""Frames in memory, compressed by zstd with a few earlier frames as its dictionary."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._src.base.optional import require
from jaxreplay._src.host.offload.shelf import Shelf

_LEVEL = 3
_MAX_DICTIONARY_FRAMES, _MAX_DICTIONARY_BYTES = 8, 2**17
# New dictionaries follow the scenery as it changes, but a batch must bring each one into cache.
_DICTIONARIES_PER_CAPACITY, _MIN_FRAMES_PER_DICTIONARY = 8, 1024


@dataclasses.dataclass(frozen=True)
class Compressed:
    """Keeps a `Buffer`'s observation leaves of 1 KB or more in host memory, compressed losslessly.

    It needs the extra "offload".

    Examples:
        >>> import numpy as np, jaxreplay as jrp
        >>> frame = np.zeros((84, 84), np.uint8)
        >>> step = jrp.Step(frame, 0, 0.0, frame + 1, False, False)
        >>> buffer = jrp.Buffer(step, capacity=100, offload=jrp.Compressed())
        >>> buffer.add(step)
        >>> buffer.sample(2).next_obs.shape, buffer.offloaded_nbytes < frame.nbytes
        ((2, 84, 84), True)
    """


class _Chunk(NamedTuple):
    frames: list[bytes]
    decompressors: list[Any]
    """One per frame. Each holds a dictionary, which is thus freed with its last frame."""


class CompressedShelf(Shelf[_Chunk]):
    def __init__(self, frame_bytes: int, chunk_frames: int, capacity: int) -> None:
        super().__init__(frame_bytes, chunk_frames)
        self._zstd = require("zstandard", "offload")
        self._sample_size = min(_MAX_DICTIONARY_FRAMES, -(-_MAX_DICTIONARY_BYTES // frame_bytes))
        self._max_gap = max(capacity // _DICTIONARIES_PER_CAPACITY, _MIN_FRAMES_PER_DICTIONARY)
        self._max_gap //= self._sample_size
        # Every `_gap`-th frame joins the samples, which become the next dictionary once complete.
        self._samples: list[bytes] = []
        self._gap, self._countdown = 1, 0
        self._use_dictionary(b"")

    @property
    def nbytes(self) -> int:
        return sum(sum(map(len, chunk.frames)) for chunk in list(self._chunks.values()))

    def _new_chunk(self) -> _Chunk:
        return _Chunk([b""] * self.chunk_frames, [None] * self.chunk_frames)

    def _write(self, chunk: _Chunk, position: int, frame: bytes) -> None:
        self._countdown -= 1
        if self._countdown <= 0:
            self._sample(frame)
        # zstandard returns its result in an allocation as large as the frame, so copy it out.
        chunk.frames[position] = bytes(memoryview(self._compressor.compress(frame)))
        chunk.decompressors[position] = self._decompressor

    def _read(self, chunks: list[_Chunk], positions: np.ndarray) -> np.ndarray:
        places = list(zip(chunks, positions.tolist(), strict=True))
        packed = [chunk.frames[at] for chunk, at in places]
        frames, start = np.empty((len(places), self.frame_bytes), np.uint8), 0
        # Neighbours mostly share a dictionary, and are then decompressed in one call.
        for decompressor, run in itertools.groupby([c.decompressors[at] for c, at in places]):
            stop = start + len(list(run))
            stream = decompressor.stream_reader(
                b"".join(packed[start:stop]), read_across_frames=True
            )
            if stream.readinto(frames[start:stop]) != (stop - start) * self.frame_bytes:
                raise OSError("A compressed frame is cut short.")
            start = stop
        return frames

    def _sample(self, frame: bytes) -> None:
        self._samples.append(frame)
        if len(self._samples) == self._sample_size:
            self._use_dictionary(b"".join(self._samples))
            self._samples, self._gap = [], min(16 * self._gap, self._max_gap)
        self._countdown = self._gap

    def _use_dictionary(self, content: bytes) -> None:
        zstd = self._zstd
        dictionary = zstd.ZstdCompressionDict(content, dict_type=zstd.DICT_TYPE_RAWCONTENT)
        self._compressor, self._decompressor = (
            zstd.ZstdCompressor(_LEVEL, dictionary),
            zstd.ZstdDecompressor(dictionary),
        )
