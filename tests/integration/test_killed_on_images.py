from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from tests.processes import children, wait_for
from tests.support import assert_trees_equal, write_pictures

STEPS = 100
TRAIN = (
    *("train", "--data=pictures", "--algorithm=idag+rice", "--views=edges", "--backbone=convnet"),
    *(f"--steps={STEPS}", "--checkpoint-every=20", "--test-domain=sketch"),
    *("--set=image_size=8", "--set=batch_size=2", "--set=model.widths=8"),
)


def last_checkpoint(run):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(Path(run, "checkpoints", str(STEPS), "default").absolute())


@pytest.mark.slow
def test_a_run_on_image_files_is_killed_and_resumes_to_the_same_bits(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures")
    with children() as start:  # With the settings of this process, which resumes the run.
        command = ("-m", "idag_bench", *TRAIN, "--out=cut")
        process = start(*command, devices=2, JAX_DEFAULT_MATMUL_PRECISION="highest")
        wait_for(Path("cut/checkpoints/20").exists, process)
    assert not Path("cut/result.json").exists()
    assert "Resuming at step" in idag(*TRAIN, "--out=cut").err
    assert idag(*TRAIN, "--out=whole").code == 0
    assert_trees_equal(last_checkpoint("cut"), last_checkpoint("whole"))
