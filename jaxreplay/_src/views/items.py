"""Plain items, alone or in consecutive runs."""

import jax.numpy as jnp

from jaxreplay._src.base.pytrees import PyTree, record, settings, static, store
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.views.base import Batch, View


@record
class ItemBatch(Batch):
    """Rows of `Items`.

    Attributes:
        data: The items; runs have a time axis after the batch axes.
        step_index: The index of each item of a run; `None` for single items.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> jrp.get(state, jrp.locate(state, [0, 1])).data.tolist()
        [7, 8]
    """

    data: PyTree
    step_index: Index | None


@settings
class Items(View[ItemBatch]):
    """Reads from a buffer made by `init_items`.

    Attributes:
        length: Reads runs of that many consecutive items of one env. Only full runs are drawn.
        stride: Makes every so many items a start, counted from the env's first.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> jrp.get(state, jrp.locate(state, 0), jrp.Items(length=2)).data.tolist()
        [7, 8]
    """

    length: int | None = static(default=None)
    stride: int = static(default=1)

    def __post_init__(self) -> None:
        checked = self.starts
        store(self, length=self.length and checked.length, stride=checked.stride)

    @property
    def starts(self) -> Starts:
        return Starts(1 if self.length is None else self.length, self.stride, cross=True)

    def read(self, reader: Reader) -> ItemBatch:
        if self.length is None:
            return ItemBatch(reader.item(), None)
        offsets = jnp.arange(self.length, dtype=jnp.int32)
        return ItemBatch(reader.item(offsets), reader.index(offsets))
