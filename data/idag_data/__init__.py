"""Data for domain generalization: source → split → batches."""

from idag_data.dataset import Dataset, Examples
from idag_data.errors import InputError
from idag_data.pipeline.encoding import fit_encoding
from idag_data.pipeline.passes import evaluation_batches, full_pass
from idag_data.pipeline.splits import Split, split
from idag_data.pipeline.stream import tf_dataset, training_batches
from idag_data.pipeline.zipped import zip_domains
from idag_data.sources.loading import load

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
