"""Embeds the class names with an image-text model, for a zero-shot head and for style views."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from idag_bench.output.console import say
from idag_data import Examples, InputError
from idag_data.cache import Store, file_digest
from idag_jax.backbones.text import embed_texts, logit_scale

PLAIN = "a photo of"
STYLES = (
    *(PLAIN, "a painting of", "a sketch of", "a cartoon of", "a 3D rendering of"),
    *("a black and white photo of", "a sculpture of", "a blurry photo of", "a clipart of"),
    *("a toy of", "a pencil drawing of", "a watercolor of", "a dark photo of", "graffiti of"),
    *("an embroidery of", "a close-up photo of", "an infographic of", "a tattoo of"),
    *("an origami of", "pixel art of", "an overexposed photo of", "a silhouette of"),
    *("a video game scene of", "a mosaic of", "a low resolution photo of", "an engraving of"),
    *("a product photo of", "an icon of", "an aerial photo of", "a photo in fog or snow of"),
)
_MOST_PROMPTS = 2000  # Each costs about a third of an image.
_VIEWS_OF_AN_EXAMPLE = 2

Floats = NDArray[np.floating]


def unit_length(vectors: Any) -> Any:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


class Prompts(NamedTuple):
    """The embedding of each style with each class."""

    embeddings: Floats
    """[styles, classes, features], of unit length. The first style is `PLAIN`."""
    logit_scale: float

    @property
    def class_embeddings(self) -> Floats:
        return self.logit_scale * unit_length(self.embeddings.mean(0))

    def styled(self, examples: Examples, seed: int) -> Examples:
        """Adds views: each example's features, moved by the difference that a style makes."""
        shifts, x = (self.embeddings[1:] - self.embeddings[0]).mean(1), np.asarray(examples.x)
        drawn = np.random.default_rng(seed).integers(
            len(shifts), size=(_VIEWS_OF_AN_EXAMPLE, len(x))
        )
        lengths = np.linalg.norm(x, axis=1, keepdims=True)
        views = {
            f"styles {i}": lengths * unit_length(unit_length(x) + shifts[styles])
            for i, styles in enumerate(drawn)
        }
        return dataclasses.replace(examples, views={**examples.views, **views})


def embed_prompts(weights: Path, classes: Sequence[str], styles: Sequence[str]) -> Prompts:
    """Embeds "STYLE a CLASS", or a style with `{}` where the class goes. Each is cached."""
    styles = list(
        dict.fromkeys([PLAIN, *(styles or STYLES[: max(_MOST_PROMPTS // len(classes), 2)])])
    )
    if len(styles) < 2:
        raise InputError(f"styles needs one beside {PLAIN!r}.")
    names = [re.sub(r"[_\s-]+", " ", name).strip() for name in classes]
    texts = [
        style.replace("{}", name)
        if "{}" in style
        else f"{style} {'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"
        for style in styles
        for name in names
    ]
    store = Store(f"prompts-{file_digest(weights)[:24]}")
    known = {text: store.get(text) for text in texts}
    if missing := [text for text in known if known[text] is None]:
        say(f"Embedding {len(missing):,} prompts")
        try:
            vectors = embed_texts(weights, missing)
        except ValueError as error:
            raise InputError(str(error)) from error
        known |= (new := {text: row.tobytes() for text, row in zip(missing, vectors, strict=True)})
        store.put(new.items())
    embeddings = np.array([np.frombuffer(known[text] or b"", np.float32) for text in texts])
    return Prompts(
        unit_length(embeddings.reshape(len(styles), len(names), -1)), logit_scale(weights)
    )
