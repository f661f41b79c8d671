import subprocess
import sys
import time
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from tests.support import assert_trees_equal, write_pictures

STEPS = 200
TRAIN = (
    *("train", "--data=pictures", "--algorithm=idag+rice", "--views=edges", "--backbone=convnet"),
    *(f"--steps={STEPS}", "--checkpoint-every=20", "--test-domain=sketch"),
    *("--set=image_size=8", "--set=batch_size=2", "--set=model.widths=8"),
)


def last_checkpoint(run):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(Path(run, "checkpoints", str(STEPS)).absolute())


@pytest.mark.slow
def test_a_run_on_image_files_is_killed_and_resumes_to_the_same_bits(idag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")  # As in this process, which resumes the run.
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    command = [sys.executable, "-m", "idag_bench", *TRAIN]
    with subprocess.Popen([*command, "--out=cut"], stderr=subprocess.DEVNULL) as process:
        while not Path("cut/checkpoints/20").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not Path("cut/result.json").exists()
    assert "Resuming at step" in idag(*TRAIN, "--out=cut").err
    assert idag(*TRAIN, "--out=whole").code == 0
    assert_trees_equal(last_checkpoint("cut"), last_checkpoint("whole"))
