"""A classifier, built by transformers from a folder's settings and its safetensors files."""

import re
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig

from tightmax.errors import InputError
from tightmax.tasks.pretrained import settings
from tightmax.tasks.pretrained.settings import Settings

# A number of classes that is the size of no other layer.
_TELLTALE = 1009


def classifier(folder: Path, classes: Any) -> Any:
    """`classes` maps each kind of configuration to transformers' model for one task."""
    if (folder / "adapter_config.json").exists():
        raise InputError("it holds an adapter; merge that into the model, and save the result")
    if not (folder / "config.json").is_file():
        raise FileNotFoundError("it is not a folder with a config.json")
    stored = PreTrainedConfig.get_config_dict(folder, local_files_only=True)[0]
    kind = settings.architecture(stored)
    if kind not in classes:
        raise InputError(f"a model of type {kind.model_type!r} cannot classify this kind of input")
    described, weights = settings.of_model(stored, kind), _weights(folder, stored)

    def configured(names: list[str]) -> Any:
        ours: Settings = {"id2label": dict(enumerate(names)), "num_labels": len(names)}
        ours |= {"label2id": None, "dtype": None, "return_dict": True}
        return kind(**described | ours)

    probe = configured([""] * _TELLTALE)
    model_class = _model_class(classes[kind], stored)
    count = _outputs(model_class, probe, weights)
    model, report = model_class.from_pretrained(
        None,
        config=configured(_names(stored, count)),
        state_dict=weights,
        # The stored type, whatever the settings say. Of several, one that rounds no weight.
        dtype=reduce(
            torch.promote_types, {x.dtype for x in weights.values() if x.is_floating_point()}
        ),
        use_kernels=False,
        ignore_mismatched_sizes=True,  # they are in the report
        output_loading_info=True,
    )
    _check_weights(model, weights, report)
    return model.eval()


def _weights(folder: Path, stored: Settings) -> dict[str, Tensor]:
    index = "model.safetensors.index.json"
    is_sharded = (folder / index).exists() and not (folder / "model.safetensors").exists()
    main = stored.get("transformers_weights") or (index if is_sharded else "model.safetensors")
    names = {main}
    if main.endswith(".safetensors.index.json") and (folder / main).exists():
        names = set(settings.read_settings(folder / main)["weight_map"].values())
    weights: dict[str, Tensor] = {}
    for name in sorted(names):
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise InputError(f"weights are read only from its own safetensors files, not {name!r}")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"it has no {name}, and no other kind of weights is read")
        weights |= load_file(folder / name)
    return weights


def _model_class(choices: Any, stored: Settings) -> Any:
    """A few architectures have several classifiers, of which the first is the usual one."""
    choices = choices if isinstance(choices, tuple | list) else [choices]
    named = stored.get("architectures") or ()
    return next((each for each in choices if each.__name__ in named), choices[0])


def _outputs(model_class: Any, probe: Any, weights: dict[str, Tensor]) -> int:
    """How many classes the stored head has. The settings may say nothing, or something else."""
    with torch.device("meta"):
        parameters = model_class(probe).named_parameters()
    head = next((name for name, x in parameters if x.shape[:1] == (_TELLTALE,)), "a head")
    if head not in weights:
        raise InputError(f"it is no trained classifier: it lacks {head}")
    return len(weights[head])


def _names(stored: Settings, count: int) -> list[str]:
    """Each output's name. One that the label map leaves out is called by its number."""
    inverted = {number: name for name, number in (stored.get("label2id") or {}).items()}
    names = {int(key): str(name) for key, name in (stored.get("id2label") or inverted).items()}
    if len(names) == count:
        return [names[key] for key in sorted(names)]
    for first in (0, 1):
        if all(first <= key < first + count for key in names):
            return [names.get(first + output, f"LABEL_{output}") for output in range(count)]
    raise InputError(f"its label map, from {min(names)} to {max(names)}, fits no {count} outputs")


def _check_weights(model: Any, weights: dict[str, Tensor], report: dict[str, Any]) -> None:
    """transformers makes up the weights that it cannot find, and skips those it has no room for."""
    unreported = [
        name
        for name, _ in model.named_parameters()
        for pattern in model._keys_to_ignore_on_load_missing or ()
        if re.search(pattern, name) and name not in weights
    ]
    if missing := [*report["missing_keys"], *unreported]:
        raise InputError(f"it is no trained classifier: it lacks {min(missing)}")
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise InputError(f"{name} has shape {list(found)}, but config.json asks for {list(wanted)}")
    # A spare head does no harm, but a spare copy of a layer is a part of the model left out.
    layers = {re.sub(r"\.\d+\.", ".", name) for name in model.state_dict()}
    for name in sorted(report["unexpected_keys"]):
        if re.sub(r"\.\d+\.", ".", name) in layers:
            raise InputError(f"it has more layers than config.json says, such as {name}")
