"""Writes an ONNX file. The few fields that an export needs do not justify a protobuf library."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_IR_VERSION = 11
_OPSETS = {"": 26, "tenon": 1}
_OWN_OPERATORS = frozenset(["Detach"])
_FLOAT, _INT, _STRING, _INTS, _STRINGS = 1, 2, 3, 7, 8


class Node(NamedTuple):
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


def _varint(number: int) -> bytes:
    number &= 2**64 - 1
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _repeated(number: int, values: Iterable[int | str | bytes]) -> bytes:
    return b"".join(_field(number, value) for value in values)


def _attribute(name: str, value: Any) -> bytes:
    if isinstance(value, (list, tuple)):
        kind, number = (_STRINGS, 9) if isinstance(value[0], str) else (_INTS, 8)
        return _field(1, name) + _repeated(number, value) + _field(20, kind)
    kind = _FLOAT if isinstance(value, float) else _STRING if isinstance(value, str) else _INT
    return _field(1, name) + _field(kind + 1, value) + _field(20, kind)


def _node(node: Node) -> bytes:
    return (
        _repeated(1, node.inputs)
        + _repeated(2, node.outputs)
        + _field(3, node.outputs[0])
        + _field(4, node.operator)
        + _repeated(5, (_attribute(*each) for each in node.attributes.items()))
        + (_field(7, "tenon") if node.operator in _OWN_OPERATORS else b"")
    )


def tensor(name: str, element_type: int, shape: Sequence[int], content: bytes) -> bytes:
    """A TensorProto."""
    return _repeated(1, shape) + _field(2, element_type) + _field(8, name) + _field(9, content)


def declaration(name: str, element_type: int, shape: Sequence[int | str]) -> bytes:
    """A ValueInfoProto. A string in `shape` names a dynamic axis."""
    axes = _repeated(1, (_field(1 if isinstance(size, int) else 2, size) for size in shape))
    return _field(1, name) + _field(2, _field(1, _field(1, element_type) + _field(2, axes)))


def model(
    nodes: Iterable[Node],
    tensors: Iterable[bytes],
    inputs: Iterable[bytes],
    outputs: Iterable[bytes],
) -> bytes:
    """A ModelProto."""
    graph = _repeated(1, map(_node, nodes)) + _field(2, "forward") + _repeated(5, tensors)
    graph += _repeated(11, inputs) + _repeated(12, outputs)
    opsets = (_field(1, domain) + _field(2, version) for domain, version in _OPSETS.items())
    return _field(1, _IR_VERSION) + _field(2, "tenon") + _field(7, graph) + _repeated(8, opsets)
