"""A finished run as a function, and the raw inputs that it takes."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from scipy.special import softmax

from idag_bench.runs.folder import RunFolder
from idag_bench.runs.frozen import backbone_function, call, predict_rows
from idag_bench.runs.plugin_check import check_unchanged
from idag_bench.runs.preprocessing import Preprocessing
from idag_bench.settings.components import RunConfig
from idag_bench.settings.model import ModelSettings
from idag_bench.settings.registry import DEFAULT
from idag_data.dataset import Rows
from idag_data.errors import InputError, choose, listed
from idag_data.images.array_scale import like_training_files
from idag_data.images.bit_depth import FRACTIONS, as_bytes
from idag_data.images.decoding import read_images
from idag_data.pipeline.encoding import Encoding
from idag_data.pipeline.nested import NestedRows
from idag_data.pipeline.passes import input_batches
from idag_data.sources.arrays import as_rows
from idag_data.tables.formats import KnownColumns
from idag_data.tables.novelty import OutOfRange, Profile
from idag_data.tables.reader import tidy_header
from idag_data.tables.source import known_columns
from idag_jax.core.contract import Predictor, State
from idag_jax.solvers.conformal import conformal_of


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """Predicts with a finished run. `load_run` returns one.

    Call it on raw inputs, or `jit` and differentiate its `apply`.

    Attributes:
        config: The run's settings.
        preparation: The encoding of the inputs and the labels that training used.
        state: The selected state.
        apply: A pure function from `encode`'s array to logits, [rows, classes], or targets,
            [rows, 1]. It computes in float32; calling the model keeps more digits of a target
            that is far from zero.

    Example:
        >>> model = idag_bench.train(
        ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="run"
        ... ).model
        >>> model.classes, jax.jit(model.apply)(model.encode(patients)).shape
        (('0', '1'), (300, 2))
    """

    config: RunConfig
    preparation: Preprocessing
    state: State
    apply: Any
    _standardised: Any = None
    """`apply`, before a target gets its units back."""
    _profile: Profile | None = None
    _features: Any = None
    """Like `apply`, for what the head sees."""
    _algorithm: Any = None
    _extractor: Any = None
    """With a frozen backbone, the function from pixels to its features."""

    def __repr__(self) -> str:
        name, config = self.config.components.algorithm.name, self.config
        if config.components.solver:
            return f"<{name}{f' on {config.backbone}' * config.frozen}, trained on {config.data}>"
        return (
            f"<{name} on {config.backbone}, trained on {config.data} for {self.state.step} steps>"
        )

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes' names, in the order of the outputs. It is empty for regression."""
        return self.preparation.classes

    @property
    def known_columns(self) -> KnownColumns:
        """A table's columns, and how training read them."""
        config = self.config
        return KnownColumns(self.preparation.encoding.columns, config.decimal, config.sheet)

    def _encoded(self, rows: Rows) -> Rows:
        out_of_range = out_of_range_encoder(self)
        encoded = out_of_range.encode(rows)
        for notice in out_of_range.notices():
            warnings.warn(notice, stacklevel=3)
        return encoded

    def _rows(self, inputs: Any) -> Rows:
        encoding = self.preparation.encoding
        if encoding.kind == "nested":
            return NestedRows(inputs)
        if isinstance(inputs, np.ndarray | jax.Array):
            rows = as_rows(np.asarray(inputs), "the inputs")
            if encoding.kind != "images" or inputs.ndim < 3:
                return rows
            pixels = np.asarray(rows)
            if pixels.dtype != np.uint8:
                if pixels.shape[1:] == encoding.shape or not encoding.ranges:
                    return rows
                pixels = as_bytes(like_training_files(pixels, encoding.ranges), FRACTIONS)
            inputs = [Image.fromarray(image.squeeze()) for image in pixels]
        if encoding.kind == "table":
            one_row = isinstance(inputs, Mapping) and not any(map(np.ndim, inputs.values()))
            frame = pd.DataFrame([inputs] if one_row else inputs)
            frame = tidy_header(frame.set_axis(range(1, len(frame) + 1)), "The table")
            return known_columns(frame, "The table", self.known_columns, self.config)
        images = [inputs] if isinstance(inputs, str | os.PathLike | Image.Image) else list(inputs)
        height, width, _ = encoding.shape
        return encoding.match_channels(read_images(images, height, width, encoding.ranges))

    def encode(self, inputs: Any) -> Any:
        """Turns raw inputs into the array that `apply` takes, as training did.

        Args:
            inputs: Image paths, Pillow images, a data frame, a dict, a list of dicts, or an array.

        Returns:
            A float32 array, [rows, ...]. Nested inputs and token ids keep their form.

        Example:
            >>> model = idag_bench.train(
            ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="run"
            ... ).model
            >>> model.encode({"age": 61, "dose": 2.0}).shape
            (1, 2)
        """
        rows = self._encoded(self._rows(inputs))
        if isinstance(rows, NestedRows):
            return rows.tree
        return np.concatenate(list(input_batches(rows)))

    def features(self, inputs: Any) -> NDArray[np.floating]:
        """Computes the features that the model's head sees.

        Args:
            inputs: As for calling the model.

        Returns:
            An array, [rows, features].

        Example:
            >>> model = idag_bench.train(
            ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="run"
            ... ).model
            >>> model.features(patients).shape
            (300, 64)
        """
        return predict_rows(call, self._features, self._encoded(self._rows(inputs)))

    def outputs(self, rows: Rows, class_shares: Mapping[str, float] | None = None) -> NDArray[Any]:
        """Computes the logits or targets for a loaded data set's inputs, a batch at a time.

        Args:
            rows: The `x` of a domain from `idag_data.load`.
            class_shares: If given, `prior_shift(class_shares)` is added to the logits.

        Returns:
            Logits, [rows, classes], or targets, [rows, 1], in float64.

        Example:
            >>> model = idag_bench.train(
            ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="run"
            ... ).model
            >>> dataset = idag_data.load(patients, label="ill", domain="site")
            >>> model.outputs(dataset.domains["a"].x).shape[1:]
            (2,)
        """
        return outputs_of(self, self._encoded(rows), class_shares)

    def prior_shift(self, class_shares: Mapping[str, float]) -> NDArray[np.float64]:
        """Computes what to add to the logits where the classes have other shares than in training.

        By Bayes' rule, that is `log(new share / training share)`.

        Args:
            class_shares: Each class's share, by name. One class may be left out, and gets the rest.

        Returns:
            An array, [classes].

        Example:
            >>> model = idag_bench.train(
            ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="run"
            ... ).model
            >>> (model.prior_shift({"1": 0.99}) > 0).tolist()
            [False, True]
        """
        if not self.classes:
            raise InputError("Class shares do not apply to regression.")
        shares = {choose(str(name), self.classes, "class"): s for name, s in class_shares.items()}
        absent = [name for name in self.classes if name not in shares]
        if len(absent) == 1 and sum(shares.values()) < 1:
            shares[absent.pop()] = 1 - sum(shares.values())
        if absent:
            raise InputError(f"The class shares leave out {listed(absent)}.")
        new = np.array([shares[name] for name in self.classes], float)
        old = np.array(self.preparation.class_shares)
        if not (np.isfinite(new).all() and new.min() >= 0 and new @ old > 0):
            raise InputError("Class shares must not be negative, nor all 0.")
        return np.log(np.maximum(np.divide(new, old, out=0 * new, where=old > 0), 1e-300))

    def __call__(
        self, inputs: Any, class_shares: Mapping[str, float] | None = None
    ) -> NDArray[Any]:
        """Predicts from raw inputs.

        Args:
            inputs: Image paths, Pillow images, a data frame, a dict, a list of dicts, or an array.
                A model that trained on nested inputs takes the same structure.
            class_shares: Each class's share where the model is used, if it differs from training.

        Returns:
            Probabilities, [rows, classes], or for regression the targets, [rows].

        Example:
            >>> model = idag_bench.train(
            ...     patients, label="ill", domain="site", algorithm="erm", steps=50, out="run"
            ... ).model
            >>> model([{"age": 61, "dose": 2.0}, {"age": 35, "dose": 0.5}]).shape
            (2, 2)
        """
        outputs = outputs_of(self, self._encoded(self._rows(inputs)), class_shares)
        return softmax(outputs, axis=1) if self.classes else outputs[:, 0]

    def covering(self, inputs: Any, coverage: float = 0.9) -> NDArray[Any]:
        """Predicts sets or intervals that hold the label for this share of a new domain's rows.

        They are conformal over the left-out training domains, so the share is an average over
        domains like those. The run must be of `auto` or `linear-probe`.

        Args:
            inputs: As for calling the model.
            coverage: The share, between 0 and 1.

        Returns:
            Flags, [rows, classes], for the classes in each row's set. For regression, the lower
            and upper bounds, [rows, 2].

        Example:
            >>> model = idag_bench.train(patients, label="ill", domain="site", out="blend").model
            >>> model.covering({"age": 61, "dose": 2.0}, 0.9).shape
            (1, 2)
        """
        cover = cover_of(self, coverage)
        return cover(outputs_of(self, self._encoded(self._rows(inputs)), None))


def out_of_range_encoder(model: TrainedModel) -> OutOfRange:
    """Returns an encoder of the model's inputs that notes values unlike training's."""
    return OutOfRange(model.preparation.encoding, model._profile)


def outputs_of(
    model: TrainedModel, encoded: Rows, class_shares: Mapping[str, float] | None
) -> NDArray[Any]:
    """Computes `TrainedModel.outputs` for rows that are already encoded."""
    shift = 0 if class_shares is None else model.prior_shift(class_shares)
    outputs = predict_rows(call, model._standardised or model.apply, encoded).astype(np.float64)
    return (model.preparation.in_units(outputs) if model._standardised else outputs) + shift


def cover_of(model: TrainedModel, coverage: float) -> Callable[[Any], NDArray[Any]]:
    """Returns the function from a model's `outputs` to its prediction sets or intervals."""
    conformal, fitted = conformal_of(model.state), model.preparation
    if not 0 < coverage < 1:
        raise InputError(f"The coverage must be between 0 and 1, such as 0.9, not {coverage:g}.")
    if not conformal:
        raise InputError(
            "Sets and intervals need a model's errors on left-out domains, which this run has not "
            f"measured. Make one with `idag fit`, or with --algorithm {DEFAULT}."
        )
    if model.classes:
        return lambda logits: conformal.sets(logits, coverage)
    return lambda targets: fitted.in_units(
        conformal.intervals((targets - fitted.target_mean) / fitted.target_spread, coverage)
    )


def _extracted(preparation: Preprocessing, extractor: Any, x: Any) -> Any:
    return extractor(x) / preparation.feature_scale if extractor else x


def _apply(
    algorithm: Predictor, preparation: Preprocessing, state: State, extractor: Any, x: Any
) -> Any:
    return preparation.in_units(algorithm.predict(state, _extracted(preparation, extractor, x)))


def _features(
    algorithm: Predictor, preparation: Preprocessing, state: State, extractor: Any, x: Any
) -> Any:
    return algorithm.features(state, _extracted(preparation, extractor, x))


def open_run(path: Path, plugins: Sequence[Any] = ()) -> TrainedModel:
    """Loads a run's selected model. `plugins` are the files or objects that it may need."""
    folder = RunFolder(path)
    description, config = folder.description(), folder.config(plugins)
    preparation = Preprocessing.from_json(description)
    model = ModelSettings.of(config).sized(description.get("network_size", {}))
    encoding, extractor = preparation.encoding, None
    if model.extractor:
        extractor = backbone_function(model.extractor, folder.weights, encoding.shape)
        encoding = Encoding("array", jax.eval_shape(extractor, encoding.zeros(1)).shape[1:])
    algorithm = model.build_predictor(preparation.task, preparation.encoding.origins)
    rows = config.batch_size, len(description["train_domains"])
    labels = jax.ShapeDtypeStruct(rows, np.int32 if preparation.classes else np.float32)
    batch = {"x": encoding.zeros(*rows), "y": labels}
    like = jax.eval_shape(algorithm.init, jax.random.key(0), batch).replace(
        opt_state=None, hyper={}
    )
    state = jax.device_put(folder.model(like))
    check_unchanged(config, algorithm, state, folder.plugin_check())
    unitless = dataclasses.replace(preparation, target_mean=0.0, target_spread=1.0)
    apply, standardised, features = (
        jax.tree_util.Partial(functools.partial(function, algorithm, fitted), state, extractor)
        for function, fitted in ((_apply, preparation), (_apply, unitless), (_features, unitless))
    )
    private = standardised, folder.profile(), features, algorithm, extractor
    return TrainedModel(config, preparation, state, apply, *private)
