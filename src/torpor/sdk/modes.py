"""One body for the blocking and the asynchronous form of each call.

A blocking client's coroutines never suspend, so running one takes a single step and no event loop.
Inside a body, reach another call through the class that defines it: `await Commands.spawn(self, ...)`.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, overload

from torpor.sdk.transport import finish

if TYPE_CHECKING:
    from torpor.sdk.client import Client

P = ParamSpec("P")
R = TypeVar("R")


class Sync:
    """Marks the type of a handle whose calls block."""


class Async:
    """Marks the type of a handle whose calls are awaited."""


M = TypeVar("M", Sync, Async)


class Handle(Generic[M]):
    """Something on a server. It takes its form from its client."""

    _blocking: ClassVar[bool | None] = None  # set by a class that has calls of its own, such as `create`
    _client: Client

    @classmethod
    def _connect(cls) -> Client:
        from torpor.sdk.client import connect

        return connect(blocking=bool(cls._blocking))


def _blocking(body: Callable[P, Awaitable[R]]) -> Callable[P, R]:
    @functools.wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return finish(body(*args, **kwargs))

    return run


def _stepping(body: Callable[P, AsyncGenerator[R, None]]) -> Callable[P, Generator[R, None, None]]:
    @functools.wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> Generator[R, None, None]:
        items = body(*args, **kwargs)
        try:
            while True:
                yield finish(anext(items))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return run


class _Method:
    def __init__(self, body: Callable[..., Any], blocking: Callable[..., Any]) -> None:
        self._forms = body, blocking
        self.__doc__ = body.__doc__

    def _bound(self, instance: Handle[Any] | None, owner: Any) -> Any:
        if instance is None:
            return self._forms[bool(owner._blocking)]
        return self._forms[instance._client.blocking].__get__(instance)


class call(_Method, Generic[P, R]):
    """A method that returns its result on a blocking handle, and a coroutine on an asynchronous one."""

    def __init__(self, body: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        super().__init__(body, _blocking(body))

    @overload
    def __get__(
        self, instance: None, owner: Any
    ) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]: ...
    @overload
    def __get__(self, instance: Handle[Sync], owner: Any) -> Callable[P, R]: ...
    @overload
    def __get__(self, instance: Handle[Async], owner: Any) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, instance: Handle[Any] | None, owner: Any) -> Any:
        return self._bound(instance, owner)


class iteration(_Method, Generic[P, R]):
    """A method that serves `for` on a blocking handle, and `async for` on an asynchronous one."""

    def __init__(self, body: Callable[Concatenate[Any, P], AsyncGenerator[R, None]]) -> None:
        super().__init__(body, _stepping(body))

    @overload
    def __get__(
        self, instance: None, owner: Any
    ) -> Callable[Concatenate[Any, P], AsyncGenerator[R, None]]: ...
    @overload
    def __get__(self, instance: Handle[Sync], owner: Any) -> Callable[P, Generator[R, None, None]]: ...
    @overload
    def __get__(self, instance: Handle[Async], owner: Any) -> Callable[P, AsyncGenerator[R, None]]: ...
    def __get__(self, instance: Handle[Any] | None, owner: Any) -> Any:
        return self._bound(instance, owner)


class class_call(Generic[P, R]):
    """Like `call`, for a class method. Its first argument is the class, which has `_blocking` set."""

    def __init__(self, body: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        self.body, self._blocking = body, _blocking(body)
        self.__doc__ = body.__doc__

    @overload
    def __get__(self, instance: object, owner: type[Handle[Sync]]) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, instance: object, owner: type[Handle[Async]]
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, instance: object, owner: Any) -> Any:
        return (self._blocking if owner._blocking else self.body).__get__(owner)
