import shutil

import numpy as np
import pytest
from PIL import Image

import idag_data
from idag_data import InputError
from idag_data.views.stored import with_views
from tests.support import write_pictures

TRAINED = ["cartoon", "photo"]


@pytest.fixture
def paired(tmp_path):
    dataset = idag_data.load(write_pictures(tmp_path / "pictures"), image_size=16)
    shutil.copytree(tmp_path / "pictures", tmp_path / "views/same")
    return lambda folder="views": with_views(dataset, tmp_path / folder, TRAINED, "sketch")


def test_an_example_and_its_views_share_crop_and_flip_and_may_lack_some(paired, tmp_path):
    for path in (tmp_path / "pictures/photo/dog").iterdir():
        other = tmp_path / "views/red/Photo/DOG" / f"{path.stem}.JPG"
        other.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), "red").save(other)
    domains = {name: paired().domains[name] for name in TRAINED}
    batch = next(idag_data.training_batches(domains, 12, views=True)(0))
    np.testing.assert_array_equal(batch["views"][:, 0, 0], batch["x"][:, 0])
    np.testing.assert_array_equal(batch["views"][:, 1, 1], batch["x"][:, 1])
    assert batch["view_mask"][:, 0].tolist() == [[True, False]] * 12
    np.testing.assert_array_equal(batch["view_mask"][:, 1, 0], batch["y"][:, 1])
    assert np.ptp(batch["views"][batch["y"][:, 1] == 1, 1, 0], axis=(1, 2)).max() < 0.02

    halves = [idag_data.training_batches(domains, 12, views=True, share=(i, 2)) for i in (0, 1)]
    np.testing.assert_array_equal(np.concatenate([next(h(0))["x"] for h in halves]), batch["x"])


def test_a_single_style_needs_no_subfolder_and_missing_views_are_reported(paired, tmp_path):
    (tmp_path / "views/same/photo/cat/3.png").unlink()
    dataset = paired("views/same")
    assert "1 images have no view" in dataset.notices[-1]
    assert "3.png" in dataset.notices[-1]
    assert not dataset.domains["sketch"].views


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda v: (v / "photo/cat/0.png").rename(v / "photo/cat/x.png"),
            r"match no image.*x\.png",
        ),
        (lambda v: (v / "photo/cat/0.png").write_text("?"), r"cannot be read.*0\.png"),
        (lambda v: shutil.copy(v / "photo/cat/0.png", v / "photo/cat/0.jpg"), "the same view"),
        (lambda v: shutil.rmtree(v / "photo"), "no views of the training domain photo"),
        (lambda v: v.rename(v.with_name("Sketch")), "the test domain's style"),
    ],
)
def test_a_faulty_views_folder_is_explained(paired, tmp_path, spoil, message):
    spoil(tmp_path / "views/same")
    with pytest.raises(InputError, match=message):
        paired()
