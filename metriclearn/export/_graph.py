"""This module assembles one ONNX graph from single operators and from other exporters' graphs."""

from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from metriclearn._typing import Array

# ONNX 1.13 and onnxruntime 1.14 brought these versions.
OPSET, IR_VERSION = 18, 8


class Graph:
    """A graph grows by one operator at a time. Its values are known by their names."""

    def __init__(self) -> None:
        self._graph, self._opsets = onnx.GraphProto(name="metriclearn"), {"": OPSET}

    def apply(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Add an operator on named values and constant arrays, and return its output's name."""
        output, names = f"{operator}_{len(self._graph.node)}", []
        for place, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}_{place}")
            if not isinstance(value, str):
                self._graph.initializer.append(numpy_helper.from_array(value, names[-1]))
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def cast(self, value: str, dtype: Any) -> str:
        return self.apply("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def look_up(self, strings: str, numbers: dict[str, int], default: int) -> str:
        self._opsets.setdefault("ai.onnx.ml", 2)
        table = {"keys_strings": list(numbers), "values_int64s": list(numbers.values())}
        return self.apply(
            "LabelEncoder", strings, domain="ai.onnx.ml", default_int64=default, **table
        )

    def include(self, model: onnx.ModelProto, value: str) -> str:
        """Feed a value to a model of one input and one output, and return that output's name."""
        part = compose.add_prefix(model, f"step_{len(self._graph.node)}_").graph
        self._graph.node.append(helper.make_node("Identity", [value], [part.input[0].name]))
        for node in part.node:
            node.ClearField("metadata_props")  # torch's stack traces, with the user's paths
        self._graph.node.extend(part.node)
        self._graph.initializer.extend(part.initializer)
        for opset in model.opset_import:
            self._opsets[opset.domain] = max(opset.version, self._opsets.get(opset.domain, 1))
        return part.output[0].name

    def finish(
        self, shape: tuple[Any, ...], input_type: Any, output: str, output_type: Any
    ) -> onnx.ModelProto:
        """Return the model from "X", a batch of samples of this shape, to "embeddings"."""

        def described(name: str, dtype: Any, *sides: Any) -> onnx.ValueInfoProto:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element, ["batch", *sides])

        self.cast(output, output_type)
        self._graph.node[-1].output[0] = "embeddings"
        self._graph.input.append(described("X", input_type, *shape))
        self._graph.output.append(described("embeddings", output_type, None))
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*opset) for opset in self._opsets.items()],
            ir_version=IR_VERSION,
            producer_name="metriclearn",
        )
        return onnx.shape_inference.infer_shapes(model)  # fills in the embedding's length
