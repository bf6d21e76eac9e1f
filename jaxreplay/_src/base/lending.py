"""Lets functions that only look at a state take a `Buffer` in its place."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Protocol, runtime_checkable


@runtime_checkable
class Lender(Protocol):
    def borrow(self) -> AbstractContextManager[Any]: ...


def takes_buffer[T, LentT, **P](
    function: Callable[Concatenate[LentT, P], T],
) -> Callable[Concatenate[LentT | Lender, P], T]:
    @functools.wraps(function)
    def call(state: Any, *arguments: Any, **options: Any) -> T:
        if not isinstance(state, Lender):
            return function(state, *arguments, **options)
        with state.borrow() as borrowed:
            return function(borrowed, *arguments, **options)

    wrapped: Any = call
    return wrapped
