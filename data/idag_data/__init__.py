"""Data for domain generalization: source → split → batches."""

from idag_data.dataset import Dataset, Examples
from idag_data.encoding import fit_encoding
from idag_data.errors import InputError
from idag_data.pipeline.passes import evaluation_batches, full_pass
from idag_data.pipeline.stream import tf_dataset, training_batches
from idag_data.pipeline.zipped import zip_domains
from idag_data.sources import load
from idag_data.splits import Split, split

__all__ = [
    "Dataset",
    "Examples",
    "InputError",
    "Split",
    "evaluation_batches",
    "fit_encoding",
    "full_pass",
    "load",
    "split",
    "tf_dataset",
    "training_batches",
    "zip_domains",
]
