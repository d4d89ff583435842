"""SigLIP's text tower: features for names of cars, in the space of the photos' embeddings."""

import inspect
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from safetensors import safe_open

from carjax.data.pipeline import padded_batches
from carjax.feature_store import FeatureStore, keys_of
from carjax.models import layers, precision
from carjax.models.backbone import Backbone
from carjax.models.families import siglip, transformer
from carjax.models.families.siglip import BLOCK_NAMES, Siglip
from carjax.models.hub import WEIGHTS_FILE, fetch
from carjax.models.layers import Linear, layer_norm
from carjax.models.network import unit_length
from carjax.models.pretrained import is_state_dict
from carjax.models.registry import BACKBONES
from carjax.models.torch_weights import read_torch_weights
from carjax.progress import progress_bar
from carjax.storage import file_stamp, fingerprint, read_json

log = logging.getLogger(__name__)

TOKENS = 64
BATCH_SIZE = 16
VOCABULARY = "text_model.embeddings.token_embedding.weight"
CHECKPOINT_NAMES = (
    *BLOCK_NAMES,
    (r"^positions", "embeddings.position_embedding.weight"),
    (r"^", "text_model."),
)


class Encoder(nn.Module):
    """Takes tokens already looked up, since the vocabulary is most of the tower's weights."""

    config: Siglip
    features: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        for name, block in self.config.blocks(self.precision).items():
            x = block.copy(name=name)(x, False)
        x = layer_norm(self.config.layer_norm_eps, "final_layer_norm")(x[:, -1])
        return unit_length(Linear(self.features, self.precision, name="head")(x))


@dataclass(frozen=True)
class TextTower:
    name: str
    path: Path
    encoder: Encoder
    logit_scale: float

    @classmethod
    def of(cls, backbone: Backbone) -> "TextTower | None":
        """The text tower of the backbone's checkpoint, or None if it has none."""
        name, vision = backbone.name, backbone.architecture
        if not isinstance(vision, Siglip) or name in BACKBONES:
            return None
        if is_state_dict(name):
            _warn_of_missing(name, "config.json or tokenizer.json")
            return None
        text = read_json(fetch(name, "config.json")).get("text_config")
        folder = Path(name)
        if text is None:
            _warn_of_missing(name, "text_config")
            return None
        if folder.is_dir() and not (folder / "tokenizer.json").exists():
            _warn_of_missing(name, "tokenizer.json")
            return None
        path = fetch(name, WEIGHTS_FILE)
        with safe_open(path, "numpy") as file:
            if VOCABULARY not in file.keys():  # noqa: SIM118
                _warn_of_missing(name, "text weights")
                return None
            logit_scale = float(np.exp(file.get_tensor("logit_scale").item()))
        dtype = precision.float_dtype(backbone.precision)
        encoder = Encoder(Siglip.with_fields_of(text), vision.hidden_size, dtype)
        return cls(name, path, encoder, logit_scale)

    def classifier(self, prompts: Sequence[str | None]) -> np.ndarray:
        """A kernel from embeddings to zero-shot logits. An output with no prompt stays at zero."""
        given = [n for n, prompt in enumerate(prompts) if prompt]
        features = self.embed(list(filter(None, prompts)))
        kernel = np.zeros((self.encoder.features, len(prompts)), np.float32)
        kernel[:, given] = self.logit_scale * (features - features.mean(0)).T
        return kernel

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Unit-length features, each computed once and then cached."""
        distinct, inverse = np.unique([text.lower() for text in texts], return_inverse=True)
        modules = siglip, transformer, layers, precision, sys.modules[__name__]
        code = list(map(inspect.getsource, modules))
        store = FeatureStore(
            fingerprint(str(self.path), file_stamp(self.path), self.encoder.precision, code)
        )
        features = store.gather(
            keys_of(distinct.tolist()),
            (self.encoder.features,),
            lambda missing: self._compute(distinct[missing].tolist()),
        )
        return features[inverse]

    def _compute(self, texts: list[str]) -> Iterator[np.ndarray]:
        tokens = self._tokenize(texts)
        used, tokens = np.unique(tokens, return_inverse=True)
        with safe_open(self.path, "numpy") as file:
            table = file.get_slice(VOCABULARY)
            vectors = np.concatenate([table[n : n + 1] for n in used.tolist()], dtype=np.float32)
        shapes = jax.eval_shape(self.encoder.init, jax.random.key(0), vectors[tokens[:1]])
        unused = rf"vision_model\..*|logit_.*|{VOCABULARY}"
        weights = jax.device_put(read_torch_weights(self.path, shapes, CHECKPOINT_NAMES, unused))
        encode = jax.jit(self.encoder.apply)
        with progress_bar("Embedding names, once", len(texts), "name") as bar:
            for rows, real in zip(*padded_batches(len(texts), BATCH_SIZE), strict=True):
                yield np.asarray(encode(weights, vectors[tokens[rows]]))
                bar.update(int(real.sum()))

    def _tokenize(self, texts: list[str]) -> np.ndarray:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(fetch(self.name, "tokenizer.json")))
        tokenizer.enable_truncation(TOKENS)
        # SigLIP 2 pads with its own token, and the first SigLIP with its end token.
        padding = tokenizer.token_to_id("<pad>" if tokenizer.token_to_id("<eos>") else "</s>")
        tokenizer.enable_padding(length=TOKENS, pad_id=padding)
        return np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)])


def _warn_of_missing(name: str, missing: str) -> None:
    log.warning("%s has no %s, so it is used without its text tower.", name, missing)
