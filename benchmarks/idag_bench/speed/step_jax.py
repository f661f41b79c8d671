"""Times our training step, dispatched as `idag_jax.fit` dispatches it."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict

import idag_jax
from idag_bench.settings.allocator import release_after_compiling
from idag_bench.settings.components import components_of
from idag_bench.speed.dag_cases import workload
from idag_bench.speed.step_cases import LEARNING_RATE, Case, Measured, Weights
from idag_bench.speed.timing import peak_megabytes, time_network
from idag_jax.backbones import MLP, ConvNet, pretrained
from idag_jax.core.optimizer import coupled_adam
from idag_jax.training.sharding import Layout
from idag_jax.training.stepper import Stepper, copied


def build_algorithm(case: Case, dtype: str) -> idag_jax.Algorithm:
    """Builds a case's algorithm, with no warm-up, so that every term of its loss is active."""
    plain = {"linear": MLP(()), "mlp": MLP(dtype=dtype), "convnet": ConvNet(dtype=dtype)}
    backbone = plain.get(case.backbone) or pretrained(case.backbone, weights=None, dtype=dtype)
    task, optimizer = idag_jax.Classification(case.classes), coupled_adam(LEARNING_RATE)
    spec = components_of({"algorithm": case.algorithm}).algorithm
    assert isinstance(spec, idag_jax.AlgorithmSpec)
    no_warmup = {name: 0 for name in ("warmup_steps", "anneal_steps") if name in spec.fields}
    as_peer = {"second_order": True} if "second_order" in spec.fields else {}
    config = spec.config(**no_warmup, **as_peer)
    return spec(backbone, task=task, config=config, optimizer=optimizer)


def _weights(state: idag_jax.State) -> Weights:
    """Flattens the state's parameters and batch statistics, for the peer to start from."""
    heads = {name: part._asdict() for name, part in state.params.items() if name != "network"}
    tree = state.params["network"].get("backbone", {})
    statistics = state.model_state.get("batch_stats", {}).get("backbone", {})
    flat = {k: v for part in (heads, tree, statistics) for k, v in flatten_dict(part).items()}
    return {".".join(path).removeprefix("network."): np.array(v) for path, v in flat.items()}


def time_step(case: Case, dtype: str, repeats: int) -> tuple[Measured, Weights]:
    """Times our step, and returns its first weights too if the case has a peer.

    iDAG gets a mid-training graph, since its initial graph takes less work than a typical one.
    """
    release_after_compiling()  # As the command does.
    algorithm, batch = build_algorithm(case, dtype), case.random_batch()
    if components_of({"algorithm": case.algorithm}).view_loss:
        batch["views"] = batch["x"][:, :, None, ::-1].copy()
    state = algorithm.init(jax.random.key(0), batch)
    if isinstance(state.params.get("graph"), idag_jax.dag.Adjacency):
        A = workload("exponential", len(state.params["graph"].positive)).graphs["mid-training"]
        graph = idag_jax.dag.Adjacency(*(jax.numpy.maximum(part, 0) for part in (A, -A)))
        state = state.replace(params=state.params | {"graph": graph})
    order = jax.random.permutation(idag_jax.Method.step_key(state), case.domains)
    weights = _weights(state) | {"order": np.array(order)} if case.with_peer else {}
    device = jax.devices()[0]
    layout = Layout([device])
    state = copied(layout.replicate(state))
    stepper = Stepper(algorithm, layout, state, batch)

    def dispatch() -> jax.Array:
        nonlocal state
        state, taken = jax.block_until_ready(stepper(state, [batch] * stepper.most_steps))
        return taken.metrics["loss"]

    losses, first, median = time_network(dispatch, repeats)
    peak = peak_megabytes((device.memory_stats() or {}).get("peak_bytes_in_use"))
    median /= stepper.most_steps
    return Measured(device.device_kind, first, median, peak, float(losses[0])), weights
