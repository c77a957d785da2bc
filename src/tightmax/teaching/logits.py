"""What a pretrained classifier makes of a sentence or a photo."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from tightmax.errors import InputError
from tightmax.tasks.pretrained import class_names, encode, load_classifier
from tightmax.teaching.score_lists import ScoreList

MAX_PIXELS = 64_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def text_logits(name: str, sentence: str) -> ScoreList:
    if not sentence.strip():
        raise InputError("Type a sentence first.")
    tokenizer, model = load_classifier(name, "text")
    # RoBERTa and its kin reserve two of their positions.
    limit = min(
        tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 514) - 2
    )
    return _logits(model, encode(tokenizer, model, sentence, truncation=True, max_length=limit)[0])


def image_logits(name: str, image: Image.Image) -> ScoreList:
    processor, model = load_classifier(name, "image")
    return _logits(model, processor(image, return_tensors="pt").to(model.dtype))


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


def _logits(model: Any, inputs: Any) -> ScoreList:
    with torch.inference_mode():
        logits: np.ndarray = model(**inputs).logits[0].double().numpy()
    return ScoreList(logits, class_names(model))
