"""The radius of each token of a sentence, in the embedding space of a text classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tightmax.errors import InputError
from tightmax.readers import load
from tightmax.readers.loaded import LoadedNetwork
from tightmax.tasks.pretrained import class_names, encode, load_classifier
from tightmax.tasks.radius import Radius, certified_radius

MAX_TOKENS = 128


@dataclass(frozen=True, eq=False)
class Sentence:
    """A classifier as a function of one sentence's word embeddings.

    `positions` are those of the sentence's own tokens, without any that the tokenizer adds.
    """

    net: LoadedNetwork
    tokens: tuple[str, ...]
    positions: tuple[int, ...]
    classes: tuple[str, ...]

    @classmethod
    def of(cls, model_name: str, text: str) -> Sentence:
        """`model_name` is a folder, or a name on the Hugging Face hub."""
        if not text.strip():
            raise InputError("the sentence is empty")
        tokenizer, model = load_classifier(model_name, "text")
        inputs, positions = encode(tokenizer, model, text)
        tokens = tuple(tokenizer.convert_ids_to_tokens(inputs["input_ids"][0]))
        limit = min(MAX_TOKENS, getattr(model.config, "max_position_embeddings", MAX_TOKENS))
        if len(tokens) > limit:
            raise InputError(f"the sentence has {len(tokens)} tokens, over the limit of {limit}")
        return cls(load(model, inputs), tokens, tuple(positions), class_names(model))

    def find(self, words: Sequence[str]) -> tuple[int, ...]:
        """The positions of these tokens, or of all if there are none. Case does not count."""
        spelt = {p: self.tokens[p].lstrip("Ġ▁").casefold() for p in self.positions}
        wanted = [word.strip().lstrip("Ġ▁").casefold() for word in words]
        for word, key in zip(words, wanted, strict=True):
            if key not in spelt.values():
                tokens = " ".join(self.tokens[p] for p in self.positions)
                raise InputError(f"{word!r} is none of the sentence's tokens: {tokens}")
        return tuple(p for p in self.positions if not wanted or spelt[p] in wanted)

    def radius(self, position: int, **settings: Any) -> Radius:
        """With that token's embedding alone moving. `settings` go to `certified_radius`."""
        where = torch.arange(len(self.tokens)) == position
        return certified_radius(self.net, self.net.example, where=where, **settings)
