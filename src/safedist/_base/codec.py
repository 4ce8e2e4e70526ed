"""Dataclasses to JSON and back. Field names are the format, and unknown fields are ignored.

A class that is decoded spells its annotations as Python 3.8 can evaluate them: `List`, `Optional`.
"""

from __future__ import annotations

import dataclasses
import json
from enum import Enum, EnumMeta
from functools import lru_cache
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

_Record = TypeVar("_Record")
_LARGEST_NUMBER = 2**63


def to_json(value: object, indent: int | None = None) -> str:
    """Serialise plain data and dataclasses."""
    return json.dumps(value, default=vars, indent=indent)


def to_plain(value: Any) -> Any:
    """As dataclasses.asdict, without its slow deep copies."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return to_plain(vars(value)) if hasattr(value, "__dataclass_fields__") else value


def decode(kind: type[_Record], data: object, name: str = "it") -> _Record:
    """Build a dataclass from parsed JSON, or raise a ValueError that calls the data `name`."""
    record: _Record = _decode(kind, data, name)
    return record


def _decode(kind: Any, value: Any, name: str) -> Any:
    if kind is Any or (type(value) is kind and kind in (str, bool)):
        return value
    origin, parts = _parts_of(kind)
    if origin is Union:
        return None if value is None else _decode(parts[0], value, name)
    if kind in (int, float):
        if isinstance(value, (int, kind)) and abs(value) < _LARGEST_NUMBER:
            return value
    elif isinstance(kind, EnumMeta) and value in list(kind):
        return kind(value)
    elif origin in (list, tuple) and isinstance(value, (list, tuple)):
        return origin(_decode(parts[0], item, name) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: _decode(parts[1], item, name) for key, item in value.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, name)
    elif hasattr(kind, "_fields") and isinstance(value, (list, tuple)):
        return _decode_fields(kind, dict(zip(kind._fields, value)), name)
    raise ValueError(f"{name} holds {repr(value)[:40]} in place of {(origin or kind).__name__}")


def _decode_fields(kind: Any, given: dict[str, Any], name: str) -> Any:
    types = _types_of(kind)
    known = {key: _decode(types[key], v, repr(key)) for key, v in given.items() if key in types}
    try:
        return kind(**known)
    except TypeError:
        # Fields without a default come first.
        raise ValueError(f"{name} lacks {next(k for k in types if k not in known)!r}") from None


@lru_cache(maxsize=None)
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@lru_cache(maxsize=None)
def _types_of(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)
