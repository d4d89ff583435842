"""A backbone's text tower: features for names of cars, in the space of the photos' embeddings."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from carjax.feature_store import FeatureStore, cache_key, keys_of
from carjax.models import layers, precision
from carjax.models.backbone import Backbone
from carjax.models.families import text_encoder, transformer
from carjax.models.families.text_encoder import TextEncoder
from carjax.models.forward import Batched
from carjax.models.hub import MissingFile, fetch, fetch_weights
from carjax.models.network import unit_length
from carjax.models.pretrained import is_state_dict
from carjax.models.registry import BACKBONES
from carjax.models.torch_weights import open_tensors, read_torch_weights
from carjax.storage import read_json

log = logging.getLogger(__name__)

BATCH_SIZE = 16


@dataclass(frozen=True)
class TextTower:
    weight_files: tuple[Path, ...]
    tokenizer_file: Path
    encoder: TextEncoder
    logit_scale: float

    @classmethod
    def of(cls, backbone: Backbone) -> "TextTower | None":
        """Returns the text tower of the backbone's checkpoint, or None if it has none."""
        kind = backbone.architecture.text_encoder
        # A listed name here is untrained, and a projection leaves the space that text shares.
        if kind is None or backbone.name in BACKBONES or backbone.projection:
            return None
        try:
            return cls._load(backbone.name, kind, precision.float_dtype(backbone.precision))
        except MissingFile as error:
            log.warning("%s It is used without a text tower.", error)
            return None

    @classmethod
    def _load(cls, name: str, kind: type[TextEncoder], dtype: str) -> "TextTower":
        if is_state_dict(name):
            raise MissingFile(f"{name} has no config.json or tokenizer.json.")
        files = fetch_weights(name)
        with open_tensors(files) as opened:
            if kind.vocabulary not in opened:
                raise MissingFile(f"{name} has only the image tower's weights.")
            logit_scale = float(np.exp(opened["logit_scale"].get_tensor("logit_scale").item()))
        encoder = kind.from_config(read_json(fetch(name, "config.json")), dtype)
        return cls(files, fetch(name, "tokenizer.json"), encoder, logit_scale)

    def classifier(self, prompts: Sequence[str | None]) -> np.ndarray:
        """Returns a kernel from embeddings to zero-shot logits, zero where there is no prompt."""
        given = [n for n, prompt in enumerate(prompts) if prompt]
        features = self.embed(list(filter(None, prompts)))
        kernel = np.zeros((self.encoder.features, len(prompts)), np.float32)
        kernel[:, given] = self.logit_scale * (features - features.mean(0)).T
        return kernel

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Returns unit-length features, each computed once and then cached."""
        distinct, inverse = np.unique([text.lower() for text in texts], return_inverse=True)
        modules = text_encoder, transformer, layers, precision, sys.modules[__name__]
        family = sys.modules[type(self.encoder).__module__]
        # Its code counts by source, since lowering it would take longer than reading the cache.
        files = self.weight_files, self.tokenizer_file
        store = FeatureStore(cache_key(files, repr(self.encoder), family, modules))
        features = store.gather(
            keys_of(distinct.tolist()),
            (self.encoder.features,),
            lambda missing: self._compute(distinct[missing].tolist()),
        )
        return features[inverse]

    def _compute(self, texts: list[str]) -> Iterator[np.ndarray]:
        encoder = self.encoder
        tokens, counts = self._tokenize(texts)
        used, tokens = np.unique(tokens, return_inverse=True)
        with open_tensors(self.weight_files) as opened:
            table = opened[encoder.vocabulary].get_slice(encoder.vocabulary)
            vectors = np.concatenate([table[n : n + 1] for n in used.tolist()], dtype=np.float32)
        shapes = jax.eval_shape(encoder.init, jax.random.key(0), vectors[tokens[:1]], counts[:1])
        unused = f"{encoder.unused_tensors}|{encoder.vocabulary}"
        weights = read_torch_weights(self.weight_files, shapes, encoder.checkpoint_names, unused)
        forward = Batched(lambda w, batch: unit_length(encoder.apply(w, *batch)), BATCH_SIZE)
        return forward.bind(weights).stream(
            lambda rows: (vectors[tokens[rows]], counts[rows]),
            len(texts),
            "Embedding names, once",
            "name",
        )

    def _tokenize(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns padded token ids, `[texts, length]`, and each text's count before the padding."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.tokenizer_file))
        tokenizer.enable_truncation(self.encoder.length)
        tokenizer.enable_padding(
            length=self.encoder.length, pad_id=self.encoder.padding_id(tokenizer)
        )
        encodings = tokenizer.encode_batch(texts)
        counts = [sum(encoding.attention_mask) for encoding in encodings]
        return np.array([encoding.ids for encoding in encodings]), np.array(counts)
