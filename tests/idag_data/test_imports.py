import subprocess
import sys

from tests.support import write_hospitals

PROGRAM = """
import sys, idag_data
dataset = idag_data.load(sys.argv[1], label="num", domain="dataset", positive=">0")
train = idag_data.split(dataset, test_domain="Hungary").train
idag_data.fit_encoding(domain.x for domain in train.values())(train["Switzerland"].x)
heavy = ("scipy", "sklearn", "tensorflow", "jax", "openpyxl")
print(*(name for name in sys.modules if name in heavy or name.endswith("ImagePlugin")))
"""


def test_reading_splitting_and_encoding_a_csv_imports_no_heavy_library(tmp_path):
    command = [sys.executable, "-c", PROGRAM, write_hospitals(tmp_path / "a.csv")]
    assert subprocess.check_output(command, text=True).split() == []
