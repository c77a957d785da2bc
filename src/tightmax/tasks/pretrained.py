"""Logits of pretrained classifiers, from a folder or the Hugging Face hub.

Weights come from safetensors files alone, and no code that comes with a model is run.
"""

import io
import os
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from tightmax.errors import InputError, MissingExtraError
from tightmax.readers.loaded import first_line
from tightmax.readers.score_lists import ScoreList

MAX_PIXELS = 64_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def text_classifier(name: str) -> tuple[Any, Any]:
    """The tokenizer and the model."""
    return _load(name, "AutoTokenizer", "AutoModelForSequenceClassification")


def text_logits(name: str, sentence: str) -> ScoreList:
    if not sentence.strip():
        raise InputError("Type a sentence first.")
    tokenizer, model = text_classifier(name)
    # RoBERTa and its kin reserve two of their positions.
    limit = min(
        tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 514) - 2
    )
    return _logits(
        model, tokenizer(sentence, return_tensors="pt", truncation=True, max_length=limit)
    )


def image_logits(name: str, image: Image.Image) -> ScoreList:
    processor, model = _load(name, "AutoImageProcessor", "AutoModelForImageClassification")
    return _logits(model, processor(image, return_tensors="pt"))


def read_image(content: bytes, name: str) -> Image.Image:
    """An upright RGB image."""
    try:
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        # A classifier scales the short side up, so a thin strip counts as the square around it.
        if max(image.size) > 50 * min(image.size) or image.width * image.height > MAX_PIXELS:
            limits = f"{MAX_PIXELS // 10**6} megapixels, or 50 times as long as it is wide"
            raise InputError(f"{name}: the image is over the limit of {limits}")
        return ImageOps.exif_transpose(image).convert("RGB")
    except InputError:
        raise
    except Exception:  # Pillow raises many kinds on damaged data
        raise InputError(f"{name}: not an intact image ({', '.join(IMAGE_FORMATS)})") from None


@cache
def _load(name: str, reader: str, kind: str) -> tuple[Any, Any]:
    # Otherwise transformers asks the hub to convert a model that has no safetensors file.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        import transformers
    except ImportError as error:
        raise MissingExtraError("A pretrained classifier", "text") from error

    def load(local: bool) -> tuple[Any, Any, dict[str, Any]]:
        options = {"trust_remote_code": False, "local_files_only": local}
        model, report = getattr(transformers, kind).from_pretrained(
            name, use_safetensors=True, output_loading_info=True, **options
        )
        return getattr(transformers, reader).from_pretrained(name, **options), model, report

    try:
        try:
            prepare, model, report = load(local=True)  # what is on the disk needs no network
        except OSError:
            prepare, model, report = load(local=False)
    except Exception as error:  # transformers raises many kinds
        raise InputError(f"Cannot load {name}: {first_line(error)}") from None
    if report["missing_keys"]:
        raise InputError(f"{name} is no trained classifier: it lacks {min(report['missing_keys'])}")
    return prepare, model.eval()


def _logits(model: Any, inputs: Any) -> ScoreList:
    with torch.inference_mode():
        logits: np.ndarray = model(**inputs).logits[0].double().numpy()
    return ScoreList(logits, tuple(str(model.config.id2label[i]) for i in range(len(logits))))
