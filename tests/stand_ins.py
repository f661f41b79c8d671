"""Made-up stand-ins: a few tiny pictures in the published layouts, and none of the real data."""

import itertools
import json
import zlib

import numpy as np
import pandas as pd
from PIL import Image


def write_picture(path, light):
    """Each file has its own noise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(zlib.crc32(path.name.encode())).integers(40, size=(12, 12, 3))
    Image.fromarray((30 + 150 * light + noise).astype(np.uint8)).save(path)


def write_listing(folder, parts=("train", "train", "train", "val", "test")):
    """Gives the table, unsaved. A picture's name tells its part."""
    rows = []
    for site, kind, (n, part) in itertools.product("ab", ("cat", "dog"), enumerate(parts)):
        rows.append((f"images/{part}-{site}-{kind}-{n}.png", kind, site, part))
        write_picture(folder / rows[-1][0], kind == "dog")
    return pd.DataFrame(rows, columns=["file", "kind", "site", "split"])


def write_waterbirds(root):
    """Waterbirds are light, except those that are tested on land: that group must score 0."""
    folder, rows = root / "waterbirds_v1.0", []
    for n, (y, place, split) in enumerate(itertools.product((0, 1), (0, 1), (0, 0, 0, 1, 2, 2))):
        name = f"00{y + 1}.Some_bird/{('train', 'val', 'test')[split]}_{n}.jpg"
        write_picture(folder / name, y and (place, split) != (0, 2))
        rows.append((n + 1, name, y, split, place, f"/o/ocean/{n:08}.jpg"))
    columns = ["img_id", "img_filename", "y", "split", "place", "place_filename"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv", index=False)
    return folder


def write_camelyon17(root):
    folder, rows = root / "camelyon17_v1.0", []
    for x, (center, tumor, split) in enumerate(itertools.product(range(5), (0, 1), (0, 0, 1))):
        slide = f"patient_{20 * center + 4:03}_node_1"
        write_picture(folder / f"patches/{slide}/patch_{slide}_x_{x}_y_96.png", tumor)
        rows.append((f"{20 * center + 4:03}", 1, x, 96, tumor, 10 * center, center, split))
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "metadata.csv")
    return folder


def write_camera_traps(root):
    """Writes the archives' layout under `raw`, and DomainBed's under `terra_incognita`."""
    classes, notes = ["cat", "dog", "deer"], root / "raw/eccv_18_annotation_files"
    notes.mkdir(parents=True)
    for part in ("train", "cis_val", "cis_test", "trans_val", "trans_test"):
        images, annotations = [], []
        for location, label in itertools.product((38, 43, 46, 100, 7), range(3)):
            name = f"{part}-{location}-{label}"
            images.append({"id": name, "file_name": f"{name}.jpg", "location": location})
            annotations += 2 * [{"image_id": name, "category_id": label}]  # Two animals.
            write_picture(root / f"raw/eccv_18_all_images_sm/{name}.jpg", label == 1)
            if location != 7 and classes[label] != "deer":
                own = root / f"terra_incognita/location_{location}/{classes[label]}"
                write_picture(own / f"{name}.jpg", label == 1)
        categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (notes / f"{part}_annotations.json").write_text(json.dumps(content))
    return root
