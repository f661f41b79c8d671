"""Embeds texts in the space of SigLIP's image features."""

import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from idag_jax.backbones.configs import text_network_size
from idag_jax.backbones.siglip import RENAMES, TextTower
from idag_jax.backbones.weights import (
    WeightsError,
    find_beside,
    find_weights,
    open_weights,
    read_weights,
)

_BATCH = 16
_END = "</s>"  # The end-of-text token, which is also the padding.
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _tokenize(weights: Path, texts: Sequence[str], tower: TextTower) -> NDArray[np.int32]:
    """Returns [texts, tower.length] token ids, padded with the end-of-text token."""
    from tokenizers import Tokenizer

    path = find_beside(weights, "tokenizer.json")
    if path is None:
        raise WeightsError(
            f"Texts need the model's tokenizer.json, and there is none beside {weights}. "
            "Get it from where the weights came from, and put it in that folder."
        )
    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
        # tokenizers 1.x needs `compile`. 0.x, which transformers requires, has no such method.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing more specific.
        raise WeightsError(f"{path} cannot be read as a tokenizer: {error}") from error
    end = tokenizer.token_to_id(_END)
    if set(tokenizer.encode("").ids) != {end} or tokenizer.get_vocab_size() > tower.vocabulary:
        raise WeightsError(
            f"{path} is not the tokenizer of these weights, or it is SigLIP 2's, which is not "
            "supported."
        )
    tokens = np.full((len(texts), tower.length), end, np.int32)
    for row, text in zip(tokens, texts, strict=True):
        ids = tokenizer.encode(" ".join(text.lower().translate(_NO_PUNCTUATION).split())).ids
        if len(ids) > tower.length:
            raise ValueError(
                f"The text that starts {text[:40]!r} has {len(ids)} tokens. "
                f"The model reads at most {tower.length}."
            )
        row[: len(ids)] = ids
    return tokens


def embed_texts(weights_path: str | Path, texts: Sequence[str]) -> NDArray[np.float32]:
    """Turns texts into vectors that can be compared with SigLIP's image features.

    Letter case, ASCII punctuation and extra spaces are dropped, as they were in its training.

    Args:
        weights_path: SigLIP's safetensors file, its folder, or its repository on the Hugging Face
            hub. tokenizer.json must lie beside it, and config.json too unless the size is base.
        texts: Each of at most 64 tokens, or the limit in config.json.

    Returns:
        An array of shape [texts, features], not normalised.

    Raises:
        WeightsError: If the text tower or its tokenizer is absent.
        ValueError: If a text is too long.
    """
    if isinstance(texts, str):
        raise TypeError("`texts` must be a list of texts, not one text.")
    path = find_weights(weights_path)
    tower = TextTower().clone(**text_network_size(path))
    tokens, inverse = np.unique(_tokenize(path, texts, tower), axis=0, return_inverse=True)
    if not len(tokens):
        return np.zeros((0, tower.features), np.float32)
    batches = np.resize(tokens, (math.ceil(len(tokens) / _BATCH), _BATCH, tower.length))
    variables = read_weights(
        path, tower, "siglip", RENAMES, True, batches[0], ("vision_model.", "logit_")
    )
    embed, variables = jax.jit(tower.apply), jax.device_put(variables)
    return np.concatenate([embed(variables, batch) for batch in batches])[inverse]


def logit_scale(weights_path: str | Path) -> float:
    """Returns the factor by which SigLIP turns the cosine of an image and a text into a logit.

    Args:
        weights_path: SigLIP's safetensors file, its folder, or its repository on the hub.

    Returns:
        The exponential of the file's `logit_scale`.
    """
    path = find_weights(weights_path)
    with open_weights(path) as file:
        if "logit_scale" not in file.keys():  # noqa: SIM118
            raise WeightsError(f"{path} is not an image-text model: it has no logit_scale.")
        return math.exp(file.get_tensor("logit_scale").item())
