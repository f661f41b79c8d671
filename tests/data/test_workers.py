import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from idag_data.workers import in_worker


def test_calls_from_several_threads_get_their_own_results():
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda n: in_worker(bytes, n), range(0, 2**20, 2**16)))
    assert found == [bytes(n) for n in range(0, 2**20, 2**16)]


def test_a_worker_is_reused_and_outlasts_a_schedulers_sigterm():
    first = in_worker(os.getpid)
    assert first != os.getpid()
    os.kill(first, signal.SIGTERM)
    assert in_worker(os.getpid) == first


def test_a_dead_worker_is_reported_and_replaced():
    first = in_worker(os.getpid)
    with pytest.raises(ChildProcessError, match="died"):
        in_worker(os._exit, 1)
    assert in_worker(os.getpid) != first


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_a_script_needs_no_main_guard_and_leaves_no_worker(tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\nfrom idag_data.workers import in_worker\n"
        f"print(in_worker(abs, -3), flush=True)\n{ending}"
    )
    # A worker shares the script's stderr, so one that lived on would keep this from returning.
    done = subprocess.run(
        [sys.executable, "-W", "error", script], capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr) == ("3\n", "")
