"""The planted benchmark's score, and its command."""

import json

import numpy as np
import pytest

from idag_bench.studies.reproduce.planted import mask_auc
from idag_bench.synthetic import planted_graph
from tests.support import sets


def test_mask_auc_scores_the_mask_and_not_the_size_of_the_nodes():
    planted = planted_graph(50, np.random.default_rng(0))
    causes = 1.0 * np.isin(planted.roles, ["parent", "indirect cause"])
    found = [
        mask_auc(lambda latents: latents * (1 + causes), mask, planted, np.eye(16))
        for mask in (causes, np.ones(16), 1 - causes)
    ]
    assert found == [1, 0.5, 0]


@pytest.mark.slow
def test_the_graph_wins_on_the_unseen_domain_and_it_resumes(idag, tmp_path):
    settings = sets(seeds=1, first_seed=100, steps=600, width=0)
    outcome = idag("reproduce", "planted", "--out", tmp_path, *settings)
    assert outcome.code == 0, outcome.err
    parts = json.loads((tmp_path / "figures.json").read_text())["parts"]
    for view in ("direct", "mixed"):
        ours = parts[f"{view}, idag-inputs, 100"]
        assert ours["auc"] >= 0.9
        assert ours["h"] == 0
        for other in ("erm", "idag-inputs, no graph"):
            assert ours["accuracy"] > parts[f"{view}, {other}, 100"]["accuracy"] + 0.1
    assert idag("reproduce", "planted", "--out", tmp_path, *settings).out == outcome.out
