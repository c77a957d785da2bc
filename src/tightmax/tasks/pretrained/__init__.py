"""Pretrained classifiers, from a folder or the Hugging Face hub.

Weights come from safetensors files alone, and no code that comes with a model is run. Since a
folder's settings can make transformers unpickle, import and download, it is never given the
folder: it gets the tensors, and those of the settings that are known to describe the model.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tightmax.errors import InputError, MissingExtraError
from tightmax.readers.loaded import first_line


def encode(tokenizer: Any, model: Any, sentence: str, **options: Any) -> tuple[dict, list[int]]:
    """The model's inputs, and the positions of the tokens that the tokenizer did not add."""
    try:
        inputs = dict(
            tokenizer(sentence, return_tensors="pt", return_special_tokens_mask=True, **options)
        )
    except TypeError, UnicodeError:
        raise InputError("the sentence is not valid Unicode text") from None
    ids, added = inputs["input_ids"][0].tolist(), inputs.pop("special_tokens_mask")[0].tolist()
    positions = [position for position, special in enumerate(added) if not special]
    if not positions:
        raise InputError("the sentence has no tokens")
    known = [ids[position] for position in positions if ids[position] != tokenizer.unk_token_id]
    if not tokenizer.decode(known).strip():
        raise InputError("no word of the sentence is in the model's vocabulary")
    if max(ids) >= getattr(model.config.get_text_config(), "vocab_size", np.inf):
        token = tokenizer.convert_ids_to_tokens(max(ids))
        raise InputError(f"the model has no embedding for the token {token!r}")
    return inputs, positions


def class_names(model: Any) -> tuple[str, ...]:
    """In the order of the outputs."""
    return tuple(model.config.id2label.values())


@cache
def load_classifier(name: str, medium: Literal["text", "image"]) -> tuple[Any, Any]:
    """The tokenizer or the image processor, and the model."""
    if find_spec("transformers") is None:
        raise MissingExtraError("A pretrained classifier", "text")
    import transformers
    from huggingface_hub import snapshot_download

    from tightmax.tasks.pretrained import checkpoints, processors

    def read(folder: str) -> tuple[Any, Any]:
        classes, read_processor = {
            "text": (transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, processors.tokenizer),
            "image": (transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, processors.for_images),
        }[medium]
        model = checkpoints.classifier(Path(folder), classes)
        model.config.name_or_path = name  # transformers knows some tokenizers by this
        return read_processor(Path(folder), model.config), model

    def fetch(local: bool) -> str:
        wanted = ["*.safetensors", "*.json", *processors.VOCABULARIES]
        return snapshot_download(
            name, allow_patterns=wanted, ignore_patterns="*/*", local_files_only=local
        )

    try:
        if Path(name).exists():
            return read(name)
        try:
            return read(fetch(local=True))  # what is on the disk needs no network
        except FileNotFoundError:
            return read(fetch(local=False))
    except Exception as error:  # transformers raises many kinds
        raise InputError(f"Cannot load {name}: {first_line(error)}") from None
