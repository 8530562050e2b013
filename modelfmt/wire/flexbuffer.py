"""As much of FlexBuffers, the schemaless kind of FlatBuffers, as an operator's options need."""

from __future__ import annotations

from modelfmt.errors import DamagedFileError

_INT, _UINT, _MAP = 1, 2, 9
_LONGEST_KEY = 256


def root_integers(data: bytes) -> dict[str, int]:
    """The integer members of a root map; nothing where the root is not a map."""

    def number(position: int, width: int) -> int:
        if width not in (1, 2, 4, 8) or not 0 <= position <= len(data) - width:
            raise DamagedFileError("an operator's options point outside themselves")
        return int.from_bytes(data[position : position + width], "little")

    def follow(position: int, width: int) -> int:
        return position - number(position, width)

    if len(data) < 3 or data[-2] >> 2 != _MAP:
        return {}
    values = follow(len(data) - 2 - data[-1], data[-1])
    width = 1 << (data[-2] & 3)
    keys = follow(values - 3 * width, width)
    key_width = number(values - 2 * width, width)
    count = number(values - width, width)
    members = {}
    for index in range(count):
        if number(values + count * width + index, 1) >> 2 in (_INT, _UINT):
            start = follow(keys + index * key_width, key_width)
            key = data[start : start + _LONGEST_KEY].partition(b"\0")[0]
            members[key.decode(errors="backslashreplace")] = number(values + index * width, width)
    return members
