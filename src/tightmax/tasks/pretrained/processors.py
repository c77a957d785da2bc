"""A model's tokenizer or image processor. transformers reads it from a folder of checked copies."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from tightmax.errors import InputError
from tightmax.tasks.pretrained.settings import Settings, is_plain, read_settings

VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "added_tokens.json", "*vocab*.json", "word_*.json"),
    *("vocab.txt", "merges.txt", "dict.txt", "*.model", "*.spm", "*.codes", "*.tokenizer"),
)
# The share of a vocabulary that may go unused. Tables of embeddings are padded to round sizes.
SPARE = 0.05

# The settings of a tokenizer that may have text in them.
_TOKENS = re.compile(r"\w+_token|\w+_special_tokens")
_KNOWN = {"added_tokens_decoder", "errors", "mecab_kwargs", "model_input_names", "never_split"}
_KNOWN |= {"padding_side", "truncation_side", "src_lang", "tgt_lang", "token_type_ids_pattern"}
_KNOWN |= {"tokenizer_class", "word_tokenizer_type", "subword_tokenizer_type"}


def tokenizer(folder: Path, config: Any) -> Any:
    stored = read_settings(folder / "tokenizer_config.json")
    for name in filter(None, (stored.get("tokenizer_class"), vars(config).get("tokenizer_class"))):
        # Any class of transformers can be named here, and would be asked to load the folder.
        found = tokenizer_class_from_name(name)
        if found and not issubclass(found, transformers.PreTrainedTokenizerBase):
            raise InputError(f"its tokenizer_class, {name!r}, is no plain tokenizer")
    files = {path for pattern in VOCABULARIES for path in folder.glob(pattern) if path.is_file()}
    special = read_settings(folder / "special_tokens_map.json")
    written = {
        "tokenizer_config.json": {
            key: value
            for key, value in stored.items()
            if key in _KNOWN or _TOKENS.fullmatch(key) or is_plain(key, value)
        },
        "special_tokens_map.json": {key: special[key] for key in special if _TOKENS.fullmatch(key)},
        "config.json": {"model_type": config.model_type},
    }
    loaded = _from_copies(transformers.AutoTokenizer, config, written, files)
    _check_vocabulary(loaded, config, {path.name for path in files})
    return loaded


def for_images(folder: Path, config: Any) -> Any:
    stored = read_settings(folder / "processor_config.json").get("image_processor")
    stored = stored or read_settings(folder / "preprocessor_config.json")
    if not stored:
        raise FileNotFoundError("it has no preprocessor_config.json")
    stored.pop("auto_map", None)
    # Those of classifiers only compute. Some others download fonts, or files that a setting names.
    known = {
        _family(name)
        for kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
        for name in IMAGE_PROCESSOR_MAPPING_NAMES.get(kind, {}).values()
    }
    name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    if name and _family(name) not in known:
        raise InputError(f"its image processor, {name!r}, is not that of a classifier")
    written = {"preprocessor_config.json": stored}
    return _from_copies(transformers.AutoImageProcessor, config, written)


def _family(name: str) -> str:
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", " processor", name)


def _from_copies(
    reader: Any, config: Any, written: Mapping[str, Settings], files: Iterable[Path] = ()
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for path in files:
            shutil.copyfile(path, Path(folder, path.name))
        for name, settings in written.items():
            Path(folder, name).write_text(json.dumps(settings))
        return reader.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )


def _check_vocabulary(loaded: Any, config: Any, files: set[str]) -> None:
    """Where files are missing or cut short, transformers makes do with what there is."""
    usual = set(loaded.vocab_files_names.values()) - {"tokenizer_config.json"}
    if usual and not usual & files:
        raise FileNotFoundError(f"it has no tokenizer files, such as {min(usual)}")
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and not (1 - SPARE) * size <= len(loaded.get_vocab()):
        count = len(loaded.get_vocab())
        raise InputError(f"its tokenizer has only {count:,} of the model's {size:,} tokens")
    if size and loaded.vocab_size > (1 + SPARE) * size:
        raise InputError(f"its tokenizer has {loaded.vocab_size:,} tokens, but the model {size:,}")
    if loaded.is_fast and _lacks_merges(loaded):
        raise InputError("its tokenizer lacks merges for its vocabulary; a file is missing or cut")


def _lacks_merges(loaded: Any) -> bool:
    """Whether byte-pair encoding has many tokens that it could never put together."""
    model = json.loads(loaded.backend_tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        return False
    prefix, suffix = (
        model[key] or "" for key in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    made = {left + right.removeprefix(prefix) for left, right in model["merges"]}
    rest = model["vocab"].keys() - made - loaded.get_added_vocab().keys()
    pieces = (token.removeprefix(prefix).removesuffix(suffix) for token in rest)
    # Single characters need no merge, and nor do markers such as <0x0A> and <unused7>.
    lost = sum(not re.fullmatch(r"(?s).?|<.+>|\[.+\]", piece) for piece in pieces)
    return lost > SPARE * len(model["vocab"])
