"""A run's scores: during training for selection, and afterwards for its result."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from idag_bench.runs.children import summarize_children
from idag_bench.runs.folder import RunFolder
from idag_bench.runs.frozen import predict_rows
from idag_bench.runs.graph import graph_of, summarize_graph
from idag_bench.runs.preprocessing import Preprocessing
from idag_bench.settings.components import RunConfig
from idag_data import Examples, Split
from idag_data.dataset import Part
from idag_data.pipeline.splits import selection_domains, validation_mask
from idag_jax import Algorithm, FitResult, Solver, State
from idag_jax.core.contract import Predictor
from idag_jax.training import hosts, scores
from idag_jax.training.averaging import with_means

Scores = dict[str, dict[str, Any]]

_MANY_DOMAINS = 200
_LEAST_FOR_INTERVALS = 30  # With that many domains, smaller ones get no intervals.


def mean_score(by_domain: Scores, name: str) -> float:
    """Averages a score over the domains in which it is defined."""
    values = np.array([domain_scores.get(name) for domain_scores in by_domain.values()], float)
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def selection_value(by_domain: Scores, name: str) -> float:
    """Returns a score over all domains, with its sign set so that higher is better.

    That is the minimum for the worst group's accuracy, and the mean for any other score.
    """
    if name == scores.WORST_GROUP:
        return min(
            (domain_scores.get(name, math.nan) for domain_scores in by_domain.values()),
            default=math.nan,
        )
    return mean_score(by_domain, name) * (-1 if name in scores.LOWER_IS_BETTER else 1)


def groups_of(
    domain: str, classes: Sequence[str], outputs: NDArray[Any], y: NDArray[Any]
) -> list[dict[str, Any]]:
    """Scores each class of one domain. Regression has no groups."""
    return [
        {"domain": domain, "class": classes[label], "examples": count, "accuracy": accuracy}
        for label, count, accuracy in (scores.by_class(outputs, y) if classes else ())
    ]


@dataclass(frozen=True)
class Scorer:
    """Scores one run's states. Of several processes, each predicts its share of the rows."""

    config: RunConfig
    folder: RunFolder
    preprocessing: Preprocessing
    split: Split
    algorithm: Predictor

    def _outputs(self, state: State, domains: Mapping[str, Examples]) -> dict[str, NDArray[Any]]:
        def of(examples: Examples) -> NDArray[Any]:
            x = examples.x[hosts.local_rows(len(examples))]
            return self.preprocessing.in_units(predict_rows(self.algorithm.predict, state, x))

        state = with_means(state, None).replace(opt_state=None)
        inputs: list[Any] = [examples.x for examples in domains.values()]
        if len(inputs) > _MANY_DOMAINS and all(isinstance(x, np.ndarray) for x in inputs):
            whole = np.concatenate(inputs)
            outputs = of(Examples(whole, np.zeros(len(whole))))
            return dict(
                zip(domains, np.split(outputs, np.cumsum([*map(len, inputs)])), strict=False)
            )
        return {name: of(examples) for name, examples in domains.items()}

    def _pooled(self, outputs: dict[str, NDArray[Any]]) -> dict[str, float]:
        """Scores all the test examples together, whatever their domains."""
        task, labels = self.algorithm.task, [self.split.test[name].y for name in outputs]
        pooled = scores.scores(task, np.concatenate(list(outputs.values())), np.concatenate(labels))
        if scores.WORST_GROUP in pooled:
            groups = itertools.chain(*map(scores.by_class, outputs.values(), labels))
            pooled[scores.WORST_GROUP] = min(accuracy for _, _, accuracy in groups)
        return pooled

    def _by_domain(
        self, outputs: dict[str, NDArray[Any]], domains: Mapping[str, Examples]
    ) -> Scores:
        task = self.algorithm.task
        least = _LEAST_FOR_INTERVALS if len(domains) > _MANY_DOMAINS else 0
        return {
            name: scores.with_intervals(task, outputs[name], e.y)
            if len(e) >= least
            else scores.scores(task, outputs[name], e.y) | {"intervals": {}}
            for name, e in domains.items()
        }

    def validation_record(self, state: State) -> dict[str, Any]:
        """Scores the validation examples, as a line of `metrics.jsonl`."""
        config, step, held = self.config, int(state.step), self.split.validation
        scored = local = hosts.local(state)
        if isinstance(self.algorithm, Algorithm):
            scored = self.algorithm.for_validation(local)
        outputs = self._outputs(scored, held)
        by_domain = {n: scores.scores(self.algorithm.task, outputs[n], held[n].y) for n in held}
        record = {"step": step, "validation": by_domain}
        if scored is not local:
            record["select_by"] = "loss"
        if config.track_test and self.split.test:
            record["test"] = self._pooled(self._outputs(state, self.split.test))
        return record

    def _selecting(self, record: dict[str, Any]) -> Scores:
        return {
            name: record["validation"][name] for name in selection_domains(self.split.validation)
        }

    def _merit(self, record: dict[str, Any]) -> float:
        score = "loss" if self.config.swad else record.get("select_by", self.config.select_by)
        return selection_value(self._selecting(record), score)

    def selection_score(self, record: dict[str, Any]) -> float:
        """Returns the number by which a validated step is selected. Higher is better."""
        takes_last = self.config.selection == "last" and not self.config.swad
        return record["step"] if takes_last or not self.split.validation else self._merit(record)

    def logged_scores(self, record: dict[str, Any]) -> dict[str, float]:
        """Returns a validation's scores over the domains that select, under `fit`'s names."""
        logged = {f"test_{name}": score for name, score in record.get("test", {}).items()}
        if not (chosen := self._selecting(record)):
            return logged
        for name in next(iter(chosen.values())):
            over_domains = selection_value if name == scores.WORST_GROUP else mean_score
            logged[f"validation_{name}"] = over_domains(chosen, name)
        logged["validation_examples"] = sum(
            domain_scores["examples"] for domain_scores in chosen.values()
        )
        return logged | {"validation": self._merit(record)}

    def _test_parts(self, outputs: NDArray[Any], name: str) -> Scores:
        """Scores two parts of the test domain: one for oracle selection, and the rest to report."""
        examples = self.split.test[name]
        held = validation_mask(name, examples, self.config.validation_share, self.config.seed)
        if examples.parts is not None:
            held &= examples.parts != Part.TEST
        return {
            part: scores.scores(self.algorithm.task, outputs[rows], examples.y[rows])
            for part, rows in {"held_out": held, "rest": ~held}.items()
            if rows.any()
        }

    def _confusion(self, outputs: dict[str, NDArray[Any]]) -> list[list[int]] | None:
        """Counts [true, predicted, count] on the test examples, or without any on validation."""
        domains = self.split.test or self.split.validation
        if not (self.preprocessing.classes and domains):
            return None
        pairs = [np.column_stack([e.y, outputs[name].argmax(1)]) for name, e in domains.items()]
        return np.column_stack(np.unique(np.vstack(pairs), axis=0, return_counts=True)).tolist()

    def _describe(self, state: State, unseen: str | None) -> dict[str, Any]:
        """Returns the entries of `result.json` for one state. `unseen` is the test domain."""
        state, split, classes = hosts.local(state), self.split, self.preprocessing.classes
        held, tested = self._outputs(state, split.validation), self._outputs(state, split.test)
        seen, test = self._by_domain(held, split.validation), self._by_domain(tested, split.test)
        by_domain = seen if unseen is None else seen | test
        chosen = {name: seen[name] for name in selection_domains(split.validation)}
        pooled = self._pooled(tested) if tested else {}
        spec, columns = self.config.components.algorithm, self.preprocessing.encoding.features
        groups = [
            group
            for name, examples in split.test.items()
            for group in groups_of(name, classes, tested[name], examples.y)
        ]
        return {
            "step": int(state.step),
            "test_accuracy": pooled.get("accuracy"),
            "test_loss": pooled.get("loss"),
            "validation_accuracy": mean_score(chosen, "accuracy"),
            "worst_group_accuracy": pooled.get(scores.WORST_GROUP),
            "validation_worst_group_accuracy": selection_value(chosen, scores.WORST_GROUP),
            "accuracy": {
                name: domain_scores.get("accuracy") for name, domain_scores in by_domain.items()
            },
            "scores": by_domain,
            "test_scores": test or None,
            "test_groups": groups or None,
            "test_parts": None if unseen is None else self._test_parts(tested[unseen], unseen),
            "confusion": self._confusion(tested or held),
            "graph": spec.graph and summarize_graph(graph_of(spec, state, columns)),
            "children": summarize_children(self.config, state, columns, list(split.train)),
            **({spec.section: spec.report(state, columns)} if spec.report else {}),
        }

    def result(self, fitted: FitResult, facts: dict[str, Any]) -> dict[str, Any]:
        """Returns the contents of `result.json`, for the selected state and the last."""
        config, averaged, unseen = self.config, fitted.averaged_steps, facts["test_domain"]
        last = self._describe(fitted.state, unseen)
        same = not averaged and int(fitted.selected.step) == last["step"]
        records = self.folder.records()
        peaks = [record["peak_h"] for record in records if "peak_h" in record]
        by_step = {record["step"]: record["test"] for record in records if "test" in record}
        selection = config.selection if self.split.validation else "last"
        return {
            "algorithm": config.components.algorithm.name,
            "data": config.data,
            "seed": config.seed,
            **{
                key: facts[key]
                for key in ("train_domains", "test_domain", "views_saw", "view_survival")
            },
            "validation_domains": selection_domains(self.split.validation),
            "selection": "swad" if averaged else selection,
            "select_by": config.select_by,
            "solved": isinstance(self.algorithm, Solver),
            "swad": averaged and {"first_step": averaged[0], "last_step": averaged[-1]},
            **(last if same else self._describe(fitted.selected, unseen)),
            "peak_h": max([*peaks, last["graph"]["h"]]) if last["graph"] else None,
            "last": last,
            **({"test_by_step": by_step} if by_step and not averaged else {}),
        }
