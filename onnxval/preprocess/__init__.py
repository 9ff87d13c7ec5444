"""Preprocessing parity: a pipeline against its stated recipe, with its mistakes named."""

from onnxval.preprocess.check import check_preprocessing
from onnxval.preprocess.result import PreprocessReport

__all__ = ["PreprocessReport", "check_preprocessing"]
