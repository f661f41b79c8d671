"""`idag export`: the file alone gives the model's predictions."""

import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from flax import nnx
from scipy.special import softmax

import idag_bench
import idag_jax
from idag_bench.applied.export.columns import encode_columns
from idag_bench.applied.export.graph import GraphBuilder
from idag_bench.applied.export.jaxpr import translate
from idag_bench.applied.export.tracing import for_any_rows
from idag_bench.applied.export.writing import write
from idag_bench.settings.components import components_of
from idag_bench.settings.registry import ALGORITHMS
from idag_data import InputError
from idag_data.images.bit_depth import Ranges
from idag_data.options import Options
from idag_jax.backbones import MLP, ConvNet, pretrained
from tests.algorithms import FURTHER_BASELINES
from tests.support import ROOT, Awkward, make_batch, write_hospitals, write_pictures

WITHOUT_JAX = """
import pickle, sys
sys.modules["jax"] = None
import onnxruntime
results = []
for path, feed in pickle.load(sys.stdin.buffer):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_outputs()]
    results.append(dict(zip(names, session.run(None, feed))))
pickle.dump(results, sys.stdout.buffer)
"""
JAX_ALONE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["idag_bench", "idag_data", "idag_jax", "rice_jax", "flax"]))
import jax
jobs = pickle.load(sys.stdin.buffer)
opened = [(jax.export.deserialize(bytearray(open(path, "rb").read())), x) for path, x in jobs]
pickle.dump([(f.platforms, jax.device_get(f.call(x))) for f, x in opened], sys.stdout.buffer)
"""


def run_in_child(program, jobs):
    command = [sys.executable, "-c", program]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(jobs)))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
    assert actual.shape == expected.shape


def feed(path, frame):
    """Returns the inputs that the file's metadata asks for."""
    metadata = {each.key: json.loads(each.value) for each in onnx.load(path).metadata_props}
    read = {
        "number": lambda values: values.to_numpy(float),
        "category": lambda values: values.fillna("").to_numpy(object),
        "date": lambda values: (values - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
    }
    return {each["name"]: read[each["kind"]](frame[each["name"]]) for each in metadata["inputs"]}


def session(graph):
    onnx.checker.check_model(model := graph.model({}), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def translated(function, width):
    g = GraphBuilder(["x"])
    x = g.reshape(g.input("x", np.float32), [-1, width])
    flat = g.reshape(translate(g, function, x, (width,)), [-1])
    g.output("y", g.cast(flat, np.float32), np.float32)
    run = session(g).run
    return lambda x: run(None, {"x": x.ravel()})[0]


def check_translation(function, width=6):
    x = np.random.default_rng(1).normal(size=(9, width)).astype("f")
    x[0] = 0
    run, expected = translated(function, width), np.asarray(jax.jit(function)(x), "f")
    for rows in (9, 1):
        assert_close(run(x[:rows]), expected[:rows].ravel())


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def constant(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f") / 2


def elementwise(x):
    size = jnp.abs(x) + 0.5
    functions = [jnp.square, jnp.exp, jnp.expm1, jnp.sin, jnp.cos, jnp.tanh, jax.lax.erf, jnp.sign]
    functions += [nn.sigmoid, nn.relu, nn.silu, nn.gelu, nn.elu, nn.softplus, nn.leaky_relu]
    functions += [nn.softmax, nn.log_softmax, jnp.floor, jnp.round, jnp.nan_to_num]
    parts = [f(x) for f in functions] + [nn.gelu(x, approximate=False), x**3, size**-2, size**0.3]
    parts += [f(size) for f in (jnp.sqrt, jax.lax.rsqrt, jnp.log, jnp.log1p)]
    parts += [jnp.clip(x, -0.5, constant(6)), jnp.minimum(x, 0), x * constant(6) - x[:, :1] / 3]
    parts += [jnp.where((x > 0) & (x <= 1) | ~(x != 0), x, 2), jnp.where(x < 0, x < -1, x >= 1)]
    return jnp.concatenate([*parts, (3 * x).astype(int) // 2, (3 * x).astype(int) % 2], axis=1)


def shapes(x):
    cube = x[:, :, None] * constant(6, 4)
    parts = [cube, cube.transpose(0, 2, 1), cube.reshape(-1, 4) @ constant(4, 2), x[:, 1:5:2]]
    parts += [cube.sum(1), cube.mean((1, 2)), cube.max(-1), cube.min(1), x.argmax(1), x[:, -1]]
    parts += [(x > 1).any(1), x[:, ::-1], x.cumsum(1), jnp.tile(x, 2), jnp.pad(x, [(0, 0), (1, 2)])]
    parts += [jnp.stack(jnp.split(x, 2, 1), 1), *jnp.unstack(cube, axis=2), jnp.ones_like(x)]
    parts += [x[:, np.array([4, 0, -1])], cube[:, np.array([1, 2]), np.array([3, 0])]]
    parts += [cube[:, np.array([[1], [2]]), :2], jax.lax.dynamic_slice_in_dim(x, 5, 2, 1)]
    parts += [jnp.take(constant(3, 2), (3 * x).astype(int), axis=0, fill_value=7)]
    parts += [x[jnp.arange(x.shape[0]), x.argmin(1)]]
    return jnp.concatenate([part.reshape(x.shape[0], -1) for part in parts], axis=1)


def ensemble(x):
    waves = jnp.sin(x[:, :, None] * constant(6, 4))
    hidden = jnp.einsum("rfk,mfke->mrfe", waves, constant(3, 6, 4, 2)).reshape(3, x.shape[0], 12)
    hidden = jnp.einsum("mri,mio->mro", nn.relu(hidden), constant(3, 12, 5))
    return jnp.einsum("mro,mro->rm", hidden, jnp.tanh(hidden)) + hidden.mean(0)[:, :3]


def forest(trees):
    rng = np.random.default_rng(0)
    feature, left, right = (jnp.array(rng.integers(-n, n, 40), "int32") for n in (6, 40, 40))
    thresholds, leaves = jnp.array(constant(40)), jnp.array(constant(40, 2))

    def predict(x):
        node = jnp.broadcast_to(jnp.arange(trees), (x.shape[0], trees))
        for _ in range(3):
            value = jnp.take_along_axis(x, feature[node], axis=1)
            node = jnp.where(value <= thresholds[node], left[node], right[node])
        return leaves[node].sum(1)

    return predict


@pytest.mark.parametrize(
    "function",
    [elementwise, shapes, ensemble, forest(5), forest(1)],
    ids=["elementwise", "shapes", "ensemble", "forest", "tree"],
)
def test_onnx_computes_what_jax_does(function):
    check_translation(function)


def test_an_unknown_operation_is_refused_unless_it_is_constant():
    check_translation(lambda x: x * jnp.sort(jnp.asarray(constant(6))))
    with pytest.raises(InputError, match=r"'sort'.*jax\.export"):
        translated(lambda x: jnp.sort(x), 6)


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(4, 3)(Awkward()(x, train).reshape(len(x), -1, 1))  # `len` needs a number.
        x = nn.max_pool(x, (2,), (2,)) + nn.avg_pool(x, (3,), (2,), "SAME")
        return nn.GroupNorm(1)(x) + nn.MultiHeadAttention(2)(nn.LayerNorm()(x))


class NnxLayers(nnx.Module):
    def __init__(self, shape, rngs):
        self.dense, self.drop = nnx.Linear(shape[0], 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(nnx.gelu(self.dense(x)))


def check_algorithm(build):
    """Translates `predict` with a random state, so that every part of the model has an effect."""
    algorithm, rng = build(task=idag_jax.Classification(3)), np.random.default_rng(0)

    def randomize(tree, least):
        return jax.tree.map(lambda x: rng.uniform(least, 0.6, x.shape).astype(x.dtype), tree)

    like = jax.eval_shape(algorithm.init, jax.random.key(0), make_batch(0, views=True))
    state = jax.device_put(randomize(like, 0.1).replace(params=randomize(like.params, -0.6)))
    check_translation(lambda x: algorithm.predict(state, x), width=5)


@pytest.mark.parametrize(  # The other baselines predict with ERM's function.
    "name", [name for name in ALGORITHMS if name not in FURTHER_BASELINES or name in ("arm", "dfr")]
)
def test_every_algorithm_translates(name):
    spec = components_of({"algorithm": name}).algorithm
    if isinstance(spec, idag_jax.SolverSpec):
        check_algorithm(lambda task: spec.factory(task=task, config=None, class_embeddings=None))
    else:
        for backbone in (MLP(()), MLP((4,))):
            check_algorithm(lambda task, backbone=backbone: spec(backbone, task=task))


@pytest.mark.parametrize("network", [Layers(), NnxLayers], ids=["linen", "nnx"])
def test_ordinary_layers_translate(network):
    check_algorithm(lambda task: idag_jax.erm(network, task=task))


def visits(count=96):
    rng = np.random.default_rng(0)
    towns = [
        "VA Long Beach",
        "new_york",
        "Saint-Étienne",
        "Gießen",
        "ZÜRICH",
        "東京",
        "St. Jo.",
        "7",
    ]
    frame = pd.DataFrame(
        {
            "label": 1e9 + rng.normal(size=count),
            "same": 1.0,
            "prediction": rng.choice(towns, count),
            "when / [é]": pd.Timestamp("1969-06-01") + pd.to_timedelta(np.arange(count) * 174, "h"),
            "constant0": rng.normal(size=count),
            "site": np.arange(count) % 2,
        }
    )
    return frame.assign(price=1e6 + frame["constant0"], kind=rng.choice(["a", "b", "ç"], count))


def visits_with_odd_cells():
    frame = visits()
    frame.loc[:2, "label"] = np.nan, 0, 1e9 + 9
    frame.loc[3:9, "prediction"] = "", "Oslo", " va long BEACH ", "New York", "7.0", "07", "NA"
    frame.loc[10, "when / [é]"] = pd.NaT
    frame.loc[11, "when / [é]"] = pd.Timestamp("2031-02-03 04:05:06")
    return frame


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    shared = {"domain": "site", "steps": 2, "algorithm": "erm", "set": {"model.widths": 4}}
    for label, other in (("kind", "price"), ("price", "kind")):
        idag_bench.train(visits().drop(columns=other), label=label, out=folder / label, **shared)
    return folder


def test_onnx_encodes_columns_exactly_as_the_run_does(runs):
    model, frame = idag_bench.load_run(runs / "kind"), visits_with_odd_cells()
    write(model, path := Path("model.onnx"))
    g = GraphBuilder(frame.columns)
    encoding = model.preparation.encoding
    g.output("x", encode_columns(g, encoding.columns, model.config), "f", *encoding.shape)
    run = session(g).run
    with pytest.warns(UserWarning, match="taken as blank|unlike every"):
        np.testing.assert_array_equal(run(None, feed(path, frame))[0], model.encode(frame))
    for infinity in (np.inf, -np.inf):
        given = feed(path, frame[:1]) | {"label": [infinity], "when / [é]": [infinity]}
        blank = given | {"label": [np.nan], "when / [é]": [np.nan]}
        np.testing.assert_array_equal(run(None, given), run(None, blank))


def test_onnx_encodes_missing_codes_of_numbers_and_dates_as_blanks(runs):
    model, frame = idag_bench.load_run(runs / "kind"), visits()[:1]
    write(model, path := Path("model.onnx"))
    options = Options(missing=("CONSTANT0=-9", "constant0=unknown", "when / [é]=1969-06-01"))
    g, encoding = GraphBuilder(frame.columns), model.preparation.encoding
    g.output("x", encode_columns(g, encoding.columns, options), "f", *encoding.shape)
    run, coded = session(g).run, feed(path, frame.assign(constant0=-9))
    blank = coded | {"constant0": [np.nan], "when / [é]": [np.nan]}
    np.testing.assert_array_equal(run(None, coded), run(None, blank))
    assert not np.array_equal(run(None, coded | {"constant0": [-8.0]}), run(None, blank))


def test_a_jax_export_states_the_black_and_white_levels(runs):
    model = idag_bench.load_run(runs / "kind")
    encoding = replace(model.preparation.encoding, ranges=Ranges(integers=(0, 4095)))
    model = replace(model, preparation=replace(model.preparation, encoding=encoding))
    (x,) = write(model, Path("model.jax"))["inputs"]
    assert x["meaning"].endswith("in integers, 0 is black and 4095 is white")


@pytest.mark.filterwarnings("ignore:.*(taken as blank|unlike every)")
def test_onnx_runtime_predicts_from_raw_columns_without_jax(runs, idag):
    patients = pd.read_csv(write_hospitals(Path("patients.csv"))).replace({"chol": {0: np.nan}})
    stored = [path.parent for path in sorted(ROOT.glob("tests/fixtures/**/result.json"))]
    cases = [(runs / "kind", visits_with_odd_cells()), (runs / "price", visits_with_odd_cells())]
    clinics = pd.read_csv(
        ROOT / "tests/fixtures/clinics.csv", parse_dates=["born"], date_format="%d/%m/%y"
    )
    for number, run in enumerate(stored):
        on_clinics = json.loads((run / "config.json").read_text())["config"]["label"] == "outcome"
        cases.append((shutil.copytree(run, f"stored{number}"), clinics if on_clinics else patients))
    jobs = []
    for number, (run, frame) in enumerate(cases):
        outcome = idag("export", run, "--out", path := f"new/{number}.ONNX")
        jobs.append((path, given := feed(path, frame)))
        assert outcome.code == 0 and all(name in outcome.out for name in given)
    jobs.append((jobs[0][0], feed(jobs[0][0], visits()[:0])))
    *results, empty = run_in_child(WITHOUT_JAX, jobs)

    assert list(jobs[0][1]) == ["label", "prediction", "when / [é]", "constant0"]
    assert [list(each) for each in results[:2]] == [["label_", "probabilities"], ["prediction_"]]
    assert [each.shape for each in empty.values()] == [(0,), (0, 3)] and len(stored) >= 3
    for (run, frame), result in zip(cases, results, strict=True):
        model, outputs = idag_bench.load_run(run), list(result.values())
        assert_close(outputs[-1], expected := model(frame))
        if model.classes:
            assert outputs[0].tolist() == [model.classes[n] for n in expected.argmax(1)]


@pytest.mark.slow
def test_a_blend_of_every_kind_of_model_runs_without_jax():
    frame = visits(400).drop(columns="kind")
    frame["price"] += 3 * (frame["constant0"] > 0.5) * (frame["prediction"] == "7")
    model = idag_bench.train(frame, label="price", domain="site", out="blend").model
    blend = model.state.extra["blend"]
    assert blend.forest.root.size and blend.networks.last.size
    write(model, path := Path("blend.onnx"))
    ((outputs,),) = map(dict.values, run_in_child(WITHOUT_JAX, [(str(path), feed(path, frame))]))
    assert_close(outputs, model(frame))
    write(model, path := Path("blend.jax"))
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    np.testing.assert_allclose(exported.call(model.encode(frame))[:, 0], model(frame), rtol=2e-7)


@pytest.mark.slow
def test_a_jax_export_runs_without_this_library(runs, idag, tiny_backbones):
    pictures = sorted(write_pictures(Path("pictures"), 3).glob("*/*/0.png"))
    options = {"algorithm": "erm", "steps": 1, "set": {"image_size": 32, "batch_size": 2}}
    idag_bench.train("pictures", backbone="resnet18", frozen=True, out="frozen", **options)
    assert "takes images" in idag("export", "frozen", "--out", "frozen.onnx").err
    assert not Path("frozen.onnx").exists()

    patients = pd.read_csv(write_hospitals(Path("patients.csv")))
    stored = shutil.copytree(ROOT / "tests/fixtures/run-format-1", "stored")
    jobs, expected = [], []
    for run, inputs in (("frozen", pictures), (stored, patients)):
        assert "encode" in idag("export", run, "--out", f"{run}.jax").out
        model = idag_bench.load_run(run)
        jobs.append((f"{run}.jax", model.encode(inputs)))
        expected.append(model(inputs))
    for (platforms, logits), probabilities in zip(
        run_in_child(JAX_ALONE, jobs), expected, strict=True
    ):
        assert platforms == ("cpu", "cuda", "tpu")
        assert_close(softmax(logits, axis=1), probabilities)


@pytest.mark.parametrize("name", ["convnet", "resnet50", "dinov2-small", "siglip-base"])
def test_image_backbones_take_a_symbolic_row_count(name, tiny_backbones):
    network = ConvNet() if name == "convnet" else pretrained(name, weights=None, image_size=32)
    _, x = for_any_rows(lambda x: x, np.zeros((28, 28, 1), np.float32))
    assert jax.eval_shape(network.init_with_output, jax.random.key(0), x)[0].shape[0] == x.shape[0]


def test_a_plugin_is_exported_only_when_named(idag):
    shutil.copytree(ROOT / "tests/plugins", ".", dirs_exist_ok=True)
    frame = visits().drop(columns="price")
    options = {"label": "kind", "domain": "site", "algorithm": "erm", "steps": 1}
    model = idag_bench.train(frame, backbone="network.py:Net", out="run", **options).model
    assert "--plugin" in idag("export", "run", "--out=own.onnx").err
    assert idag("export", "run", "--out=own.onnx", "--plugin=network.py").code == 0
    assert_close(
        onnxruntime.InferenceSession("own.onnx").run(None, feed("own.onnx", frame))[1], model(frame)
    )


def test_a_failed_export_gives_its_reason_and_keeps_the_old_file(runs, idag, monkeypatch):
    write(model := idag_bench.load_run(runs / "kind"), old := Path("old.onnx"))
    kept = old.read_bytes()
    with pytest.raises(InputError, match="'sort'"):
        write(replace(model, _standardised=lambda x: jnp.sort(x)[:, :3]), old)
    assert "is a folder" in idag("export", runs / "kind", "--out=.").err
    monkeypatch.setitem(sys.modules, "onnx", None)
    outcome = idag("export", runs / "kind", "--out", old)
    assert (outcome.code, "pip install onnx" in outcome.err, old.read_bytes()) == (1, True, kept)
