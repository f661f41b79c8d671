from pathlib import Path

import numpy as np
import pytest

import idag_data
from idag_data import InputError
from idag_data.cache import cache_location
from idag_data.sources.tfds import library


def test_npz_vectors_and_images(tmp_path):
    x = np.arange(4 * 3 * 8 * 8, dtype=np.uint8).reshape(4, 3, 8, 8)
    np.savez(tmp_path / "a.npz", X=x, y=np.array([b"b", b"a", b"a", b"b"]), domain=[10, 2, 10, 2.0])
    dataset = idag_data.load(tmp_path / "a.npz")
    assert (list(dataset.domains), dataset.classes) == (["2", "10"], ("a", "b"))
    np.testing.assert_array_equal(dataset.domains["2"].x[1, ..., 2], x[3, 2])
    assert dataset.domains["2"].y.tolist() == [0, 1]

    np.savez(tmp_path / "b.npz", x=np.eye(3), y=[[0.5], [1.5], [-2]])
    dataset = idag_data.load(tmp_path / "b.npz")
    assert list(dataset.domains["all"].x.frame) == ["x0", "x1", "x2"]
    assert dataset.domains["all"].y.tolist() == [0.5, 1.5, -2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(2), "labels": [0, 1]}, "lacks the array y. It has: x, labels"),
        ({"x": np.eye(2), "y": np.eye(2)}, "one value for each of x's 2 rows"),
        ({"x": np.eye(2), "y": np.array([{}, {}])}, "plain arrays"),
        ({"x": [[np.inf], [0]], "y": [0, 1]}, "not finite"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        idag_data.load(tmp_path / "a.npz")


def store(folder, features, examples, config=None, version="1.0.0", shards=None):
    tfds = library()
    features = features | {"label": tfds.features.ClassLabel(names=["dark", "light"])}
    tfds.dataset_builders.store_as_tfds_dataset(
        "made_up",
        version,
        tfds.features.FeaturesDict(features),
        {"train": list(enumerate(examples[2:])), "test": list(enumerate(examples[:2]))},
        config=config,
        data_dir=folder,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards),
    )


def shaded(size):
    return [
        {"image": np.full((size, size, 3), 255 * (i % 2), np.uint8), "label": i % 2}
        for i in range(8)
    ]


def assert_labels_match_shades(dataset, sizes):
    assert {name: len(examples) for name, examples in dataset.domains.items()} == sizes
    assert dataset.classes == ("dark", "light")
    for examples in dataset.domains.values():
        batch = next(idag_data.evaluation_batches(examples))
        np.testing.assert_allclose(batch["x"].mean((1, 2, 3)), batch["y"], atol=1e-5)


@pytest.mark.slow
def test_tfds_configs_as_domains(tmp_path):
    for config, size in (("photo", 9), ("sketch", 12)):
        store(tmp_path, {"image": library().features.Image()}, shaded(size), config)
    for _ in ("the shards are indexed", "the index is in the cache"):
        dataset = idag_data.load("tfds:made_up", data_dir=tmp_path, image_size=8)
        assert_labels_match_shades(dataset, {"photo": 8, "sketch": 8})
    assert list(idag_data.load("tfds:made_up/photo", data_dir=tmp_path).domains) == ["photo"]


@pytest.mark.parametrize(
    ("configs", "cause"),
    [(("160px-v2", "full-size"), "named as sizes"), (("plain", "fine"), "the same pictures")],
)
def test_tfds_sizes_are_not_domains(tmp_path, configs, cause):
    noise = np.random.default_rng(0).integers(256, size=(8, 12, 12, 3), dtype=np.uint8)
    for zoom, config in enumerate(configs, 1):
        pictures = noise.repeat(zoom, 1).repeat(zoom, 2)
        examples = [{"image": image, "label": i % 2} for i, image in enumerate(pictures)]
        store(tmp_path, {"image": library().features.Image()}, examples, config)
    with pytest.raises(InputError, match=f"{cause}.*Choose one"):
        idag_data.load("tfds:made_up", data_dir=tmp_path)
    assert len(idag_data.load("tfds:made_up", data_dir=tmp_path, domain="config").domains) == 2
    one = idag_data.load(f"tfds:made_up/{configs[0]}", data_dir=tmp_path, image_size=12)
    tested = idag_data.split(one).test[configs[0]].x.pixels()
    assert {each.tobytes() for each in tested} == {each.tobytes() for each in noise[:2]}


def test_tfds_images_stream_from_their_shards_in_the_sets_own_order(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(50, 40, 40, 3), dtype=np.uint8)
    examples = [{"scan": {"front": image}, "label": i % 2} for i, image in enumerate(noise)]
    store(tmp_path, {"scan": {"front": library().features.Image()}}, examples, shards=2)
    builder = library().builder("made_up", data_dir=tmp_path, try_gcs=False)
    splits = [builder.as_dataset(split=name).as_numpy_iterator() for name in ("test", "train")]
    expected = np.stack([each["scan"]["front"] for split in splits for each in split])

    domains = idag_data.load("tfds:made_up", data_dir=tmp_path, image_size=40).domains
    np.testing.assert_array_equal(domains["all"].x.pixels(), expected)
    batch = next(iter(idag_data.tf_dataset(domains, 50, augmented=False, as_bytes=True)))
    pairs = zip(batch["pixels"].numpy(), batch["y"].numpy()[:, 0], strict=True)
    assert {pixels.tobytes(): y for pixels, y in pairs} == {
        image.tobytes(): i % 2 for i, image in enumerate(noise)
    }
    cached = sum(path.stat().st_size for path in cache_location().rglob("*") if path.is_file())
    assert cached < noise.nbytes / 10

    next(Path(builder.data_dir).glob("*train.tfrecord-00001*")).write_bytes(b"")
    with pytest.raises(InputError, match=r"become unreadable: .*train\.tfrecord-00001"):
        next(idag_data.training_batches(domains, 50)(0))


@pytest.mark.slow
def test_a_tfds_version_has_all_its_configs(tmp_path):
    features = {"image": library().features.Image(shape=(8, 8, 3))}
    for config in ("photo", "sketch"):
        store(tmp_path, features, shaded(8), config)
    store(tmp_path, features, shaded(8)[:6], "photo", "2.0.0")
    for version in ("1.0.0", "1.*.*"):
        dataset = idag_data.load(f"tfds:made_up:{version}", data_dir=tmp_path)
        assert_labels_match_shades(dataset, {"photo": 8, "sketch": 8})
    with pytest.raises(InputError, match=r"could not get made_up/sketch:2\.0\.0"):
        idag_data.load("tfds:made_up:2.0.0", data_dir=tmp_path)
    (tmp_path / "made_up" / "cartoon").mkdir()
    with pytest.raises(InputError, match="could not get made_up/cartoon"):
        idag_data.load("tfds:made_up", data_dir=tmp_path)


def test_a_tfds_download_that_failed_is_finished_or_refused(tmp_path):
    tfds, unreachable = library(), {"b"}

    class Flaky(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in "abc")

        def _info(self):
            label = tfds.features.ClassLabel(names=["dark", "light"])
            features = {"image": tfds.features.Image(shape=(8, 8, 3)), "label": label}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            if self.builder_config.name in unreachable:
                raise ConnectionError("the line dropped")
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate(shaded(8))

    for _ in ("the download", "the same command again"):
        with pytest.raises(InputError, match=r"flaky/b .the line dropped"):
            idag_data.load("tfds:flaky", data_dir=tmp_path)
    unreachable.clear()
    dataset = idag_data.load("tfds:flaky", data_dir=tmp_path)
    assert_labels_match_shades(dataset, {"a": 8, "b": 8, "c": 8})


def test_a_tfds_feature_as_the_domain(tmp_path):
    types = library().features
    features = {"image": types.Image(shape=(8, 8, 3)), "meta": {"camera": types.Text()}}
    store(
        tmp_path, features, [e | {"meta": {"camera": "ab"[i > 2]}} for i, e in enumerate(shaded(8))]
    )
    dataset = idag_data.load("tfds:made_up", data_dir=tmp_path, domain="meta/camera")
    assert_labels_match_shades(dataset, {"a": 3, "b": 5})
    with pytest.raises(InputError, match="Did you mean meta/camera"):
        idag_data.load("tfds:made_up", data_dir=tmp_path, domain="camera")


def test_a_tfds_set_without_images_is_a_table(tmp_path):
    features = {"size": library().features.Tensor(shape=(2,), dtype=np.float32), "site": np.int64}
    store(
        tmp_path, features, [{"size": [i % 2, 7], "site": i // 4, "label": i % 2} for i in range(8)]
    )
    examples = idag_data.load("tfds:made_up", data_dir=tmp_path, domain="site").domains["1"]
    assert examples.x.frame.to_dict("list") == {"size0": examples.y.tolist(), "size1": [7] * 4}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("tfds:space:name", "is not NAME"),
        ("absent.csv", "no file or folder"),
        ("pcas", "mean pacs"),
    ],
)
def test_unknown_data_is_explained(data, message):
    with pytest.raises(InputError, match=message):
        idag_data.load(data)
