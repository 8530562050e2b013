"""`--set` and `--unset`: changes to a model's info or device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from modelfmt.errors import ModelError, UsageError, unknown_name
from modelfmt.model.model import Model, changed, with_info
from modelfmt.wire.text import parse_json

_WHOLE_NUMBERS = ("device", "core_num", "args_num", "batch_num", "tile_num")


def parse_setting(setting: str) -> tuple[str, Any]:
    """`KEY=VALUE`, whose value is text but for a few counts, or `KEY:=JSON`."""
    key, equals, value = setting.partition("=")
    if not equals or not key.removesuffix(":"):
        raise UsageError(f"--set {setting}: expected KEY=VALUE or KEY:=JSON")
    try:
        if key.endswith(":"):
            return key[:-1], parse_json(value)
        return key, int(value) if key in _WHOLE_NUMBERS else value
    except ModelError as error:
        raise UsageError(f"--set {setting}: {error.cause}") from None
    except ValueError:
        raise UsageError(f"--set {setting}: expected a whole number") from None


def apply_settings(model: Model, values: Mapping[str, Any], unset: Iterable[str] = ()) -> Model:
    """A value of None unsets its key, since what is unknown is left out."""
    unset = [unset] if isinstance(unset, str) else list(unset)
    if not values and not unset:
        return model
    for key in unset:
        if key != "device" and key not in model.info:
            raise unknown_name("info key", key, model.info)
    changes = {**dict.fromkeys(unset), **values}
    if "name" in changes and not changes["name"]:
        raise UsageError("a model needs a name; set another instead")
    device = changes.pop("device", model.device)
    try:
        return changed(with_info(model, {**model.info, **changes}), device=device)
    except ModelError as error:
        raise UsageError(f"cannot set {error.cause}") from None
