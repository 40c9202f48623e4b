"""Reference networks and their data."""

from .data import DATASETS, Data, load_data
from .networks import cnn, course_classifier, mlp, paper_network, residual_network

__all__ = [
    "DATASETS",
    "Data",
    "cnn",
    "course_classifier",
    "load_data",
    "mlp",
    "paper_network",
    "residual_network",
]
