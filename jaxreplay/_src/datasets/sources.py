"""What a caller passes as flat arrays: a mapping, a file's path, or a list of these."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.optional import require
from jaxreplay._src.datasets.keys import Fields
from jaxreplay._src.datasets.rows import PartNumber
from jaxreplay._src.files.npz import Path, local_file

Source = Mapping[str, Any] | Path


@contextmanager
def open_sources(
    data: Source | Sequence[Source], open_file: Callable[[Path], AbstractContextManager[Any]]
) -> Iterator[dict[PartNumber, Fields]]:
    """The arrays of each part. Files stay open until the context ends."""
    sources: dict[PartNumber, Any] = (
        dict(enumerate(data)) if isinstance(data, list | tuple) else {None: data}
    )
    with ExitStack() as files:
        opened = {}
        for i, source in sources.items():
            name = "data" if i is None else f"data[{i}]"
            if from_file := isinstance(source, str | os.PathLike):
                source = files.enter_context(open_file(source))
            check_type(name, source, Mapping, "Pass a dict of arrays, a path, or a list of these.")
            opened[i] = Fields(source, name, from_file=from_file)
        yield opened


def open_hdf5(path: Path) -> Any:
    file = local_file(path)
    try:
        return require("h5py", "datasets").File(file, "r")
    except OSError as error:
        raise type(error)(
            f"{path} must be a whole HDF5 file; for an npz, pass numpy.load(path). h5py: {error}"
        ) from error
