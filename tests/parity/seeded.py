"""Weights and inputs that follow from their names, so that only outputs need to be stored."""

import math
import re
import zlib

import numpy as np

TEXTS = ["a red audi a4 2012", "blue rover van"]
WORDS = ["<pad>", "<eos>", "<unk>", "audi", "rover", "a4", "a6", "red", "blue", "van", "2012"]


def noise(name, shape):
    """Uniform, with mean 0 and variance 1. NumPy promises never to change PCG64's raw stream."""
    count = math.prod(shape)
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(count // 8 + 1)
    values = bits.astype("<u8", copy=False).view(np.int8)[:count].astype(np.float32)
    values += 0.5
    values /= 74
    return values.reshape(shape)


def tensor(name, shape, gain):
    """A tensor in PyTorch's layout, at a scale that keeps the signal alive in a deep network."""
    values = noise(name, shape)
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    if len(shape) > 1:
        values *= gain / math.sqrt(math.prod(shape[1:]))
        return values
    is_a_scale = re.search(r"(weight|running_var|gamma|lambda1)$", name)
    return np.asarray(0.1 * values + bool(is_a_scale), np.float32)


def tensors(shapes, gain):
    return {name: tensor(name, shape, gain) for name, shape in shapes.items()}


def pixels(size):
    """Two images that differ in color and contrast, which survive a global average."""
    contrast = np.array([50, 15]).reshape(2, 1, 1, 1)
    color = np.array([[130, 100, 160], [40, 210, 90]]).reshape(2, 1, 1, 3)
    return (color + contrast * noise("pixels", (2, size, size, 3))).astype(np.uint8)


def write_tokenizer(folder):
    """A word for each token, and an end token after each text."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", WORDS.index("<eos>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
