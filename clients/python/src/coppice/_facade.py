"""What the generated blocking classes stand on."""

from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from coppice import _io


class Facade:
    _by_async_class: ClassVar[dict[type, type[Facade]]] = {}
    _async: Any

    def __init_subclass__(cls, wraps: type | None = None) -> None:
        if wraps:
            cls._by_async_class[wraps] = cls

    def __repr__(self) -> str:
        return repr(self._async).replace("Async", "", 1)

    def _wait(self, start: Callable[[], Awaitable[object]]) -> Any:
        try:
            return self._wrap(_io.wait(start))
        except StopAsyncIteration:
            raise StopIteration from None

    def _wrap(self, value: object) -> Any:
        if value is self._async:
            return self
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        if kind := self._by_async_class.get(type(value)):
            facade = object.__new__(kind)
            facade._async = value
            return facade
        return value

    @staticmethod
    def _unwrap(value: object) -> Any:
        return value._async if isinstance(value, Facade) else value
