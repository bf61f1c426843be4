"""This package writes fitted models as ONNX files."""

from metriclearn.export._onnx import export_onnx

__all__ = ["export_onnx"]
