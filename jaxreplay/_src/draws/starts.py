"""Where a view's rows may start."""

import dataclasses

from jaxreplay._src.base.arguments import positive_int
from jaxreplay._src.base.pytrees import store
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH


@dataclasses.dataclass(frozen=True)
class Starts:
    """Which transitions a row may start at; by default all of them.

    Attributes:
        length: How many steps of the episode must be written, from the start on.
        stride: Makes every so many steps a start, counted from the episode's first.
        cross: Counts `length` and `stride` through each env's whole stream of steps.
        whole_episodes: Allows only the first step of a finished episode.

    Examples:
        >>> import jaxreplay as jrp
        >>> jrp.Sequences(8, "inside", stride=4).starts
        Starts(length=8, stride=4, cross=False, whole_episodes=False)
    """

    length: int = 1
    stride: int = 1
    cross: bool = False
    whole_episodes: bool = False

    def __post_init__(self) -> None:
        for name in ("length", "stride"):
            value = positive_int(name, getattr(self, name))
            if value > MAX_EPISODE_LENGTH:
                raise ValueError(f"{name} must be at most {MAX_EPISODE_LENGTH:,}, got {value:,}.")
            store(self, **{name: value})
        if self.whole_episodes and (self.cross or self.stride > 1):
            raise ValueError("whole_episodes has no meaning together with cross or a stride.")

    @property
    def prioritized_starts(self) -> Starts:
        """The starts that need a mass: these, and any that will become one just by growing older.

        Under `cross`, a step is too new for a full window only for a while. It gets its mass at
        once, and draws leave out the newest steps, so that one state serves every `length`.
        """
        return Starts(stride=self.stride, cross=self.stride > 1) if self.cross else self

    @property
    def need_episodes(self) -> bool:
        """Whether it takes episodes to tell which transitions are starts."""
        return not self.cross and self != Starts()

    @property
    def come_later(self) -> bool:
        """Whether later steps of its episode decide if a step is a start."""
        return self.whole_episodes or (self.length > 1 and not self.cross)
