"""Our step, dispatched as `fit` dispatches it."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict

import idag_jax
from idag_bench.settings.components import components_of
from idag_bench.speed.dag import example_matrices
from idag_bench.speed.step_cases import Case, Measured, Weights
from idag_bench.speed.timing import (
    SECONDS_FOR_A_STEP,
    median_milliseconds,
    milliseconds,
    peak_megabytes,
)
from idag_jax.backbones import MLP, ConvNet, pretrained
from idag_jax.core.optimizer import coupled_adam
from idag_jax.training.sharding import Layout
from idag_jax.training.stepper import Stepper, copied

LEARNING_RATE = 1e-5  # Slow, so that the graph stays as it was set while the steps are timed.


def algorithm_of(case: Case, dtype: str) -> idag_jax.Algorithm:
    plain = {"linear": MLP(()), "mlp": MLP(dtype=dtype), "convnet": ConvNet(dtype=dtype)}
    backbone = plain.get(case.backbone) or pretrained(case.backbone, weights=None, dtype=dtype)
    task, optimizer = idag_jax.Classification(case.classes), coupled_adam(LEARNING_RATE)
    spec = components_of({"algorithm": case.algorithm}).algorithm
    assert isinstance(spec, idag_jax.AlgorithmSpec)
    config = spec.config(
        **{name: 0 for name in ("warmup_steps", "anneal_steps") if name in spec.fields}
    )
    return spec(backbone, task=task, config=config, optimizer=optimizer)


def _weights(state: idag_jax.State) -> Weights:
    heads = {name: part._asdict() for name, part in state.params.items() if name != "network"}
    tree = state.params["network"].get("backbone", {})
    statistics = state.model_state.get("batch_stats", {}).get("backbone", {})
    flat = {k: v for part in (heads, tree, statistics) for k, v in flatten_dict(part).items()}
    return {".".join(path).removeprefix("network."): np.array(v) for path, v in flat.items()}


def time_step(case: Case, dtype: str, repeats: int) -> tuple[Measured, Weights]:
    """Times our step. iDAG gets a mid-training graph, since its first one needs less work."""
    algorithm, batch, layout = (
        algorithm_of(case, dtype),
        case.batch_of_noise(),
        Layout(jax.devices()[:1]),
    )
    if components_of({"algorithm": case.algorithm}).view_loss:
        batch["views"] = batch["x"][:, :, None, ::-1].copy()
    state = algorithm.init(jax.random.key(0), batch)
    if isinstance(state.params.get("graph"), idag_jax.dag.Adjacency):
        A = example_matrices(len(state.params["graph"].positive))["mid-training"]
        graph = idag_jax.dag.Adjacency(*(jax.numpy.maximum(part, 0) for part in (A, -A)))
        state = state.replace(params=state.params | {"graph": graph})
    order = jax.random.permutation(idag_jax.Method.step_key(state), case.domains)
    weights = _weights(state) | {"order": np.array(order)} if case.with_peer else {}
    state = copied(layout.replicate(state))
    stepper, losses = Stepper(algorithm, layout, state, batch), []

    def dispatch() -> None:
        nonlocal state
        state, taken = jax.block_until_ready(stepper(state, [batch] * stepper.most_steps))
        losses.append(taken.metrics["loss"])

    first = milliseconds(dispatch)
    median = median_milliseconds(dispatch, repeats, SECONDS_FOR_A_STEP) / stepper.most_steps
    device = layout.local_devices[0]
    peak = peak_megabytes((device.memory_stats() or {}).get("peak_bytes_in_use"))
    return Measured(device.device_kind, first, median, peak, float(losses[0][0])), weights
