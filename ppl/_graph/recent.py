"""A bounded cache in memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class Recent(Generic[Item]):
    """The most recently used items, each built once however many threads ask for it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.RLock()
        self._items: OrderedDict[Hashable, Item] = OrderedDict()

    def get(self, key: Hashable, build: Callable[[], Item]) -> Item:
        """The item of this key, built if it is absent. A full cache then drops its least recently used item."""
        with self._lock:
            item = self._items.pop(key) if key in self._items else build()
            self._items[key] = item
            if len(self._items) > self._size:
                self._items.popitem(last=False)
            return item

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._items.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


# The shared cache of graphs and compiled programs, keyed by what they compute. One call of the library adds a few
# items, so there is room for some dozens of calls.
traced: Recent[Any] = Recent(128)
