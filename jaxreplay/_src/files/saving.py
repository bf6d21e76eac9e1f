"""From a state to a file."""

import jax
from jax.experimental import multihost_utils

from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.contents.export import export_tables
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.contents.tables import Blocks
from jaxreplay._src.episodes.state import State, readable
from jaxreplay._src.files.manifest import manifest_of
from jaxreplay._src.files.npz import Path, write_npz
from jaxreplay._src.functions.calls import check_state


def save(path: Path, state: State) -> None:
    """Writes everything in `state`, or in a stack of states, to one npz file.

    Args:
        path: A local file; missing folders are made. A file already there is replaced only once
            the new one is whole, and never if it is read-only.
        state: If it spans processes, all of them must call `save`.

    Returns:
        Nothing, once the file is on disk.

    Examples:
        >>> import os, tempfile, jaxreplay as jrp
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jrp.save(f"{folder}/buffer.npz", jrp.init_items(0, capacity=10))
        ...     os.listdir(folder)
        ['buffer.npz']
    """
    if isinstance(path, State):
        raise TypeError("save takes the path first: save(path, state).")
    check_state(state, may_be_stack=True)
    if not is_concrete(state):
        raise TypeError("save cannot run under jit, scan or vmap. Save the state that they return.")
    if state.stack_shape and state.sharding:
        raise ValueError("A stack of sharded states cannot be saved as one. Save each of them.")
    check_arrays(state)
    is_local = all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(state))
    with readable(state) as state:
        arrays = {"manifest": Blocks.of(manifest_of(state)), **export_tables(state)}
        (write_npz if is_local else _write_together)(path, arrays)


def _write_together(path: Path, arrays: dict[str, Blocks]) -> None:
    """Every process takes part in each read, and the first one writes."""
    is_writer, failure = jax.process_index() == 0, None
    if is_writer:
        try:
            write_npz(path, arrays)
        except Exception as error:
            failure = error
    # The others would wait for ever for reads that a failed writer had left out.
    for array in arrays.values():
        for _ in array.blocks:
            pass
    if multihost_utils.broadcast_one_to_all(failure is not None):
        raise failure or OSError(f"Process 0 could not write {path}.")
