"""From a file to a state."""

from collections.abc import Callable
from typing import Any, TypedDict

from jax.sharding import NamedSharding

from jaxreplay._src.base.devices import created_on, placement_of
from jaxreplay._src.contents.checked_tables import TablesError
from jaxreplay._src.contents.layout import Layout
from jaxreplay._src.contents.restore import restore_tables
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.manifest import damaged, read_manifest
from jaxreplay._src.files.npz import Path, open_npz


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `load`."""

    like: Any
    sharding: NamedSharding | None
    device: Any


def load(
    path: Path, *, like: Any = None, sharding: NamedSharding | None = None, device: Any = None
) -> State:
    """Reads what `save` wrote. The same key then gives the same batch as before.

    Args:
        path: A local file. One that is damaged, foreign or too new raises `ValueError`.
        like: The example given to `init`, or a state made from it. It is needed only for
            containers other than dicts, tuples and lists.
        sharding, device: As for `init`, whatever the saved state's were; by default those of a
            state given as `like`. With a sharding, every process must call `load`.

    Returns:
        The state, or the stack of states, that was saved.

    Examples:
        >>> import tempfile, jaxreplay as jrp
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jrp.save(f"{folder}/buffer.npz", jrp.add(jrp.init_items(0, capacity=10), 7))
        ...     int(jrp.size(jrp.load(f"{folder}/buffer.npz")))
        1
    """
    return load_as(lambda layout: layout, path, like=like, sharding=sharding, device=device)


def load_as(
    adapt: Callable[[Layout], Layout],
    path: Path,
    *,
    like: Any = None,
    sharding: NamedSharding | None = None,
    device: Any = None,
) -> State:
    """`load`, into the layout that `adapt` gives for the saved one."""
    if sharding is None and device is None and isinstance(like, State):
        device, sharding = placement_of(like)

    def read() -> State:
        with open_npz(path) as arrays:
            layout, stack = read_manifest(str(path), arrays, like, sharding)
            planned = adapt(layout).abstract(stack)
            if stack and planned.offload:
                raise ValueError(f"{path} holds a stack of {stack} buffers. Use jaxreplay.load.")
            try:
                return restore_tables(planned, arrays)
            except TablesError as error:
                raise damaged(str(path), str(error)) from None

    return created_on(device, sharding, read)
