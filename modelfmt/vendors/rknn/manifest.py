"""The JSON of an RKNN file. It has no schema, so a fact of another form than expected is unknown.

Only the list of inputs and outputs is required.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, at_json_path
from modelfmt.model import dtypes
from modelfmt.model.names import unique_names
from modelfmt.model.tensor import Tensor

_SIDES = ("input", "output")
_TOOLKIT1_TYPE = "VSI_NN_TYPE_"
_DTYPE_SPELLINGS = {"BOOL8": "BOOL", "": None}


class Port(NamedTuple):
    """An input or an output."""

    tensor: Tensor
    stored_type: Mapping[str, Any]


class Manifest:
    def __init__(self, text: bytes, frame_version: int) -> None:
        self.warnings: list[str] = []
        """What was repaired or assumed, here or by the reader of the body."""
        self.members = json_object(_as_json_text(text.rstrip(b"\0")))
        self._frame_version = frame_version
        sides = _listed_tensors(self.members)
        entries = [entry for side in sides for entry in side]
        if len(entries) < len(self.members["graph"]):
            self.warnings.append("its JSON lists an input or output twice; it is shown once")
        self.is_of_toolkit1 = "ovxlib_version" in self.members or any(
            _vx_type(entry).startswith(_TOOLKIT1_TYPE) for entry in entries
        )
        names = unique_names([text_member(entry, "url") for entry in entries])
        ports = list(map(self._port, names, entries))
        self.inputs, self.outputs = ports[: len(sides[0])], ports[len(sides[0]) :]

    def info(self) -> dict[str, Any]:
        chips = self.members.get("target_platform")
        chips = chips if isinstance(chips, list) else [chips]
        return {
            "name": text_member(self.members, "name"),
            "format": "rknn",
            "format_version": self._frame_version,
            "producer": "RKNN-Toolkit" if self.is_of_toolkit1 else "RKNN-Toolkit2",
            "version": text_member(self.members, "version"),
            "target": ",".join(chip for chip in chips if isinstance(chip, str)) or None,
            "source_framework": text_member(self.members, "ori_network_platform"),
        }

    def _port(self, name: str, entry: Mapping[str, Any]) -> Port:
        size = entry.get("size")
        if not isinstance(size, list):
            raise DamagedFileError(f"its JSON gives {name!r} no size")
        spelling = _vx_type(entry).removeprefix(_TOOLKIT1_TYPE)
        dtype = _DTYPE_SPELLINGS.get(spelling, dtypes.canonical(spelling))
        with at_json_path(name):  # toolkit 1 lists the innermost dimension first
            tensor = Tensor(
                name=name, dtype=dtype, shape=size[::-1] if self.is_of_toolkit1 else size
            )
        return Port(tensor, object_member(entry, "dtype"))


def json_object(text: str) -> Mapping[str, Any]:
    """Empty for anything else. Not strict: toolkit 1 writes with Python, which allows Infinity."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def object_member(parent: object, key: str) -> Mapping[str, Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def text_member(parent: Mapping[str, Any], key: str) -> str | None:
    value = parent.get(key)
    return value if isinstance(value, str) and value else None


def numbers_member(parent: Mapping[str, Any], key: str) -> list[float]:
    """One number counts as a list of one. Empty unless all are numbers that a float32 can hold."""
    value = parent.get(key)
    items: list[Any] = value if isinstance(value, list) else [value]
    return items if all(type(item) in (int, float) and abs(item) < 2**128 for item in items) else []


def _vx_type(entry: Mapping[str, Any]) -> str:
    return text_member(object_member(entry, "dtype"), "vx_type") or ""


def _listed_tensors(members: Mapping[str, Any]) -> list[list[Mapping[str, Any]]]:
    """The `norm_tensor` entries that `graph` points to: the inputs, and the outputs."""
    tensors, links = members.get("norm_tensor"), members.get("graph")
    if not isinstance(tensors, list) or not isinstance(links, list):
        raise DamagedFileError("what follows its body is no JSON description of a model")
    by_id = {
        entry["tensor_id"]: entry
        for entry in tensors
        if isinstance(entry, dict) and isinstance(entry.get("tensor_id"), int)
    }
    positions: dict[str, dict[int, int]] = {side: {} for side in _SIDES}
    for link in links:
        match link:
            case {
                "left": side,
                "left_tensor_id": int(position),
                "right_tensor_id": int(tensor),
            } if side in _SIDES and tensor in by_id:
                positions[side].setdefault(tensor, position)
            case _:
                raise DamagedFileError("its JSON has an input or output without a tensor")
    return [
        [by_id[tensor] for tensor in sorted(side, key=side.__getitem__)]
        for side in positions.values()
    ]


def _as_json_text(data: bytes) -> str:
    """Decode JSON so that each byte that is not UTF-8 reads as `\\xNN` once it is parsed."""
    text = data.decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: rf"\\x{ord(byte[0]) & 0xFF:02x}", text)
