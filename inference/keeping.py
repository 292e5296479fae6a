"""Keeping a loaded model from one round of questions to the next, and no longer than the command that needs it.

Whatever holds a model takes the GPUs' memory, so only one such thing is ever kept.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class _Keeper(ExitStack):
    key: Hashable = None
    held: Any = None

    def release(self) -> None:
        self.key = self.held = None
        self.close()


_keeper: ContextVar[_Keeper] = ContextVar("keeper")


def is_keeping() -> bool:
    return _keeper.get(None) is not None


@contextmanager
def keeping_engines() -> Iterator[None]:
    """Workers and servers that start inside this block, or this decorated function, stay up until it ends."""
    if is_keeping():
        yield
        return
    token = _keeper.set(keeper := _Keeper())
    try:
        yield
    finally:
        _keeper.reset(token)
        keeper.release()


@contextmanager
def kept(key: Hashable, start: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """What is kept under `key`, started in place of anything else. An error stops it: it may have work in hand."""
    with keeping_engines():
        keeper = _keeper.get()
        try:
            if keeper.key != key:
                keeper.release()
                keeper.key, keeper.held = key, keeper.enter_context(start())
            yield keeper.held
        except BaseException:
            keeper.release()
            raise
