"""Length-prefixed messages of JSON values, bytes and NumPy arrays, nested at any depth.

A payload is the raw buffers, then the JSON that refers to them by offset, then the JSON's offset.
Arrays are not copied in either direction, so a large message does not hold the GIL.
"""

import json
import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

LENGTH_BYTES = 8
_BYTES_KEY, _ARRAY_KEY = "\0bytes", "\0array"
_ALIGNMENT = 8
_NUMERIC_KINDS = "biuf"
Payload = bytes | memoryview


def encode_message(value: object) -> list[Payload]:
    """Return the parts to write in order. Raises TypeError for an unsupported type."""
    parts: list[Payload] = []
    offset = 0

    def append_buffer(buffer: Payload) -> list[int]:
        nonlocal offset
        span, padding = [offset, offset + len(buffer)], bytes(-len(buffer) % _ALIGNMENT)
        parts.extend((buffer, padding))
        offset += len(buffer) + len(padding)
        return span

    def extract_buffer(item: object) -> object:
        if isinstance(item, bytes | memoryview):
            return {_BYTES_KEY: append_buffer(memoryview(item).cast("B"))}
        if isinstance(item, np.ndarray) and item.dtype.kind in _NUMERIC_KINDS:
            span = append_buffer(item.ravel().view(np.uint8).data)
            return {_ARRAY_KEY: [*span, item.dtype.str, item.shape]}
        if isinstance(item, np.generic):
            return item.item()
        raise TypeError(f"{type(item).__name__} cannot be sent to another process")

    trailer = json.dumps(value, default=extract_buffer).encode()
    trailer += offset.to_bytes(LENGTH_BYTES)
    return [(offset + len(trailer)).to_bytes(LENGTH_BYTES), *parts, trailer]


def decode_payload(payload: Payload) -> Any:  # noqa: ANN401 (any JSON value)
    """Decode a message without its length prefix. Its arrays are views of `payload`."""
    view = memoryview(payload)

    def insert_buffer(item: dict[str, Any]) -> object:
        if _BYTES_KEY in item:
            return view[slice(*item[_BYTES_KEY])].tobytes()
        if _ARRAY_KEY in item:
            start, end, dtype, shape = item[_ARRAY_KEY]
            return np.frombuffer(view[start:end], dtype).reshape(shape)
        return item

    structure = view[int.from_bytes(view[-LENGTH_BYTES:]) : -LENGTH_BYTES]
    return json.loads(structure.tobytes(), object_hook=insert_buffer)


def read_payload(read_into: Callable[[memoryview], int]) -> Payload:
    """Read one message. Raises EOFError if `read_into` returns 0 before it is complete."""

    def read_exactly(byte_count: int) -> memoryview:
        remaining = buffer = np.empty(byte_count, np.uint8).data
        while remaining:
            if not (read_count := read_into(remaining)):
                raise EOFError
            remaining = remaining[read_count:]
        return buffer

    return read_exactly(int.from_bytes(read_exactly(LENGTH_BYTES)))


def encode_exception(error: Exception) -> list[str]:
    class_name = f"{type(error).__module__}:{type(error).__qualname__}"
    return [class_name, str(error), "".join(traceback.format_exception(error))]


def decode_exception(class_name: str, message: str, child_traceback: str) -> Exception:
    """Keep the class if it is a builtin or this package's, and otherwise use RuntimeError."""
    error: Exception = RuntimeError(f"{class_name}: {message}")
    if class_name.startswith(("builtins:", "hsgdet.")):
        error_class = pkgutil.resolve_name(class_name)
        if issubclass(error_class, Exception) and not issubclass(error_class, UnicodeError):
            error = error_class.__new__(error_class, message)  # `__init__` may take other arguments
    error.add_note(f"In the child process:\n{child_traceback}")
    return error
