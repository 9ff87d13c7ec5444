"""A model's outputs as results: detections compared as sets, a classifier's top-1, a map's marked pixels."""

from onnxval.detections.choose import FORMATS, choose_reader
from onnxval.detections.outcome import Outcome, Reader
from onnxval.ops.flips import locate

__all__ = ["FORMATS", "Outcome", "Reader", "choose_reader", "locate"]
