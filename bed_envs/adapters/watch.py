"""Noticing that a user has changed a task, or patched a class, since an env last looked."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bed_envs.core.task import Task

_DEPTH, _MAX_ITEMS, _MAX_NUMBERS = 3, 100, 10_000  # of what is looked into; a larger thing is known by its identity


def is_ours(module: str) -> bool:
    """Whether a module is the library's, and not a user's."""
    return module.startswith("bed_envs.")


class Watch:
    """Tells whether an attribute of some objects or classes has been replaced.

    An env asks at every reset, so the usual answer is one comparison of dictionaries. If it `looks_inside`, it also
    notices an object's attribute that is added, or changed in place, which takes longer.
    """

    def __init__(self, parts: Sequence[Any], looks_inside: bool = False, has_changed: bool = False) -> None:
        self._parts, self._looks_inside, self._has_changed = parts, looks_inside, has_changed
        self._types = list(map(type, parts))
        self._namespaces = [namespace for part in parts for namespace in _namespaces(part)]
        self._insides = self._look_inside()
        self._remember()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._parts, self._looks_inside, self.has_changed())  # a class's namespace can't be pickled

    def has_changed(self) -> bool:
        """Whether anything has changed since the watch began."""
        if self._types != list(map(type, self._parts)) or self._insides != self._look_inside():
            self._has_changed = True
        elif not (self._has_changed or _equal(self._namespaces, self._copies)):
            before = self._attributes
            self._remember()
            self._has_changed = not all(map(_still_holds, self._attributes, before))
        return self._has_changed

    def accept(self) -> None:
        """Take the parts as they are now for unchanged, as after a call in which they changed themselves."""
        if not _equal(self._namespaces, self._copies):
            self._remember()

    def _look_inside(self) -> list[Any] | None:
        return [_contents(_own_attributes(part), _DEPTH) for part in self._parts] if self._looks_inside else None

    def _remember(self) -> None:
        self._copies = [dict(namespace) for namespace in self._namespaces]
        self._attributes = [_attributes(part) for part in self._parts]


def _namespaces(part: Any) -> list[Mapping[str, Any]]:
    """Where the attributes of an object or a class are looked up, in order."""
    if isinstance(part, type):
        return [vars(base) for base in part.__mro__ if base.__module__ not in ("builtins", "abc")]
    return [getattr(part, "__dict__", {}), *_namespaces(type(part))]


def _attributes(part: Any) -> dict[str, Any]:
    """Every attribute by its name. A cached property stands for its own cache, which fills by itself."""
    attributes: dict[str, Any] = {}
    for namespace in reversed(_namespaces(part)):
        caches = [name for name in namespace if type(attributes.get(name)) is cached_property]
        attributes |= {name: value for name, value in namespace.items() if name not in caches}
    attributes.pop("__slotnames__", None)  # which pickling adds
    return attributes


def _own_attributes(part: Any) -> dict[str, Any]:
    """An object's own attributes, less the caches."""
    kind = type(part)
    return {name: value for name, value in vars(part).items() if type(getattr(kind, name, None)) is not cached_property}


def _contents(value: Any, depth: int) -> Any:
    """A summary of a value, which differs once a part of it is added, replaced, or changed in place."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray) and np.prod(value.shape) <= _MAX_NUMBERS:
        return (value.numpy(force=True) if isinstance(value, torch.Tensor) else value).tobytes()
    items = _items(value) if depth else None
    if items is None or len(items) > _MAX_ITEMS:
        return _Same(value), None if items is None else len(items)
    return [(key, _contents(item, depth - 1)) for key, item in items]


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """What a container or a user's object holds, by key; None for anything else."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    is_opaque = isinstance(value, torch.Tensor) or callable(value) or not hasattr(value, "__dict__")
    is_librarys = is_ours(type(value).__module__) and not isinstance(value, Task)
    return None if is_opaque or is_librarys else list(_own_attributes(value).items())


class _Same:
    """An object in a summary, which equals only itself. Holding it keeps its identity from being reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _still_holds(now: dict[str, Any], before: dict[str, Any]) -> bool:
    """Whether the attributes that were there `before` are the same objects. A new name overrides nothing."""
    return all(name in now and now[name] is value for name, value in before.items())


def _equal(namespaces: list[Mapping[str, Any]], copies: list[dict[str, Any]]) -> bool:
    try:
        return namespaces == copies  # an object is equal to itself without being asked
    except (ValueError, RuntimeError, TypeError):  # an array, a tensor or a table was replaced, and won't be compared
        return False
