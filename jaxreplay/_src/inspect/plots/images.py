"""The frames of a stacked observation."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxreplay._src.inspect.plots.canvas import Axes, AxesArray, new_axes

_MAX_FRAMES = 16


def frames(
    stack: ArrayLike, axes: Sequence[Axes] | AxesArray | None = None
) -> Sequence[Axes] | AxesArray:
    """Draws a stack of images side by side, oldest first.

    Args:
        stack: Up to 16 frames, such as `batch.obs[0]`. Its shape is `[frames, height, width]`, or
            has 1 or 3 channels last.
        axes: One per frame; by default those of a new figure.

    Returns:
        The axes, one per frame.

    Examples:
        >>> import numpy as np
        >>> from jaxreplay import plots
        >>> [ax.get_title() for ax in plots.frames(np.zeros((2, 84, 84)))]
        ['t - 1', 't']
    """
    stack = np.asarray(stack)
    if (stack.ndim != 3 and stack.shape[3:] not in ((1,), (3,))) or len(stack) > _MAX_FRAMES:
        raise ValueError(
            f"stack must be [frames, height, width] with up to {_MAX_FRAMES} frames, or have 1 or "
            f"3 channels last, got shape {stack.shape}. Pick one row of a batch, as in "
            "batch.obs[0], and move other axes with numpy.moveaxis."
        )
    axes = new_axes(1.8 * len(stack), 2.1, len(stack)) if axes is None else axes
    # One scale for all, so that padding looks blank.
    stack = stack.astype(float) - stack.min(initial=0)
    for age, ax, frame in zip(
        range(len(stack))[::-1], axes, stack / (stack.max() or 1), strict=True
    ):
        ax.imshow(frame, cmap="gray", vmin=0, vmax=1)
        ax.set(title=f"t - {age}" if age else "t", xticks=[], yticks=[])
    return axes
