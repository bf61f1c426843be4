"""This package finds, aligns and embeds the faces in photos, with dlib."""

from metriclearn._optional import require

require("dlib", "faces")
require("PIL", "faces")

from metriclearn.faces.encoder import FaceEncoder

__all__ = ["FaceEncoder"]
