"""Write an estune plugin in Python: subclass Plugin, and call serve from the program's main.

The messages are those of plugin.proto. An optional number that is absent is unknown, though protobuf reads it as 0:
test it with HasField.
"""

from ._plugin import Plugin, Step, setting
from ._serve import serve
from .plugin_pb2 import (
    MEASURE_DISTANCE,
    MEASURE_KEPT_LOSS,
    MEASURE_METRIC,
    MEASURE_NOISE,
    MEASURE_PROBE,
    MEASURE_SAMPLE_GRADS,
    MEASURE_WEIGHTS,
    Output,
    Signal,
    Spec,
)

__all__ = [
    "MEASURE_DISTANCE",
    "MEASURE_KEPT_LOSS",
    "MEASURE_METRIC",
    "MEASURE_NOISE",
    "MEASURE_PROBE",
    "MEASURE_SAMPLE_GRADS",
    "MEASURE_WEIGHTS",
    "Output",
    "Plugin",
    "Signal",
    "Spec",
    "Step",
    "serve",
    "setting",
]
