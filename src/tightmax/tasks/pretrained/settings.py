"""The JSON files of a model's folder, cut down to what cannot name a file, a module or an address.

Only text can name one. So numbers and flags pass, and text passes under known keys alone.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from tightmax.errors import InputError
from tightmax.readers.files import MEGABYTE, read_text

type Settings = dict[str, Any]

MAX_BYTES = 64 * MEGABYTE
# Text that architectures read, though their configuration classes do not declare it.
_UNDECLARED = {"conv_act", "layer_types", "norm_rel_ebd", "rope_parameters", "rope_scaling"}
_UNDECLARED |= {"summary_activation", "summary_type", "tokenizer_class"}
# Without these, the model would be another one, and with them it may run foreign code.
_UNSUPPORTED = ("quantization_config", "per_layer_config")
# Architectures that fetch kernels from the hub, or have another library load the model.
_FOREIGN = ("mra", "yoso", "timm_wrapper")


def read_settings(path: Path) -> Settings:
    """Empty if there is no such file."""
    try:
        settings = json.loads(read_text(path, MAX_BYTES)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path.name} does not hold a JSON object")
    return settings


def is_plain(key: str, value: Any) -> bool:
    """Whether this is a public setting that has no text in it."""
    if isinstance(value, list):
        return all(is_plain(key, item) for item in value)
    return not key.startswith("_") and not isinstance(value, str | dict)


def architecture(stored: Settings) -> type[PreTrainedConfig]:
    kind = str(stored.get("model_type"))
    if kind not in CONFIG_MAPPING or kind in _FOREIGN:
        raise InputError(f"its model_type, {kind!r}, needs code from outside transformers")
    return CONFIG_MAPPING[kind]


def of_model(stored: Settings, kind: type[PreTrainedConfig]) -> Settings:
    """Those settings that describe the architecture, at every depth."""
    for key in _UNSUPPORTED:
        if stored.get(key):
            raise InputError(f"a model with a {key} is not supported")
    known = {field.name for field in dataclasses.fields(kind)} | {*kind.attribute_map, *_UNDECLARED}
    kept = {key: value for key, value in stored.items() if key in known or is_plain(key, value)}
    for key, usual in kind.sub_configs_defaults.items():
        # CLIP and its kin may keep a second set of a part's settings, which wins.
        if part := (stored.get(key) or {}) | (stored.get(f"{key}_dict") or {}):
            inner = usual.config_class
            if not issubclass(inner, PreTrainedConfig):  # the file may name any architecture
                if part.get("model_type", usual.model_type) != usual.model_type:
                    raise InputError(f"its {key} is of another type than {usual.model_type!r}")
                inner = CONFIG_MAPPING[usual.model_type]
            kept[key] = of_model(part, inner)
    return kept
