"""What every device's graph has in common: nodes, a file of weights, and a manifest."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kvdecode.graphs.manifest import WEIGHTS_FILE, Manifest
from kvdecode.models.spec import HEAD
from kvdecode.progress import progress
from kvdecode.weights.base import Weights
from kvdecode.weights.rows import Array

Dimensions = Sequence[str | int]

_ALIGNMENT = 4096

# ONNX Runtime shares buffers between dimensions of one name, so only equal sizes share a name.
PAGED_INPUTS: Mapping[str, Dimensions] = {
    "input_ids": ["tokens"],
    "position_ids": ["tokens"],
    "cumulative_lengths": ["rows_plus_one"],
    "past_lengths": ["rows"],
    "page_table": ["rows", "pages_per_row"],
    "logit_rows": ["results"],
}


class GraphWriter:
    """A graph under construction. Large tensors go to the file a piece at a time."""

    def __init__(self, weights: Weights, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self.weights = weights
        self.advance = advance
        """Call it with each count of matrix values that has been written."""
        self.initializers: dict[str, TensorProto] = {}
        self.step_bytes = 0
        self._file = file
        self._nodes: list[NodeProto] = []

    def node(
        self, domain: str, op: str, inputs: list[str], outputs: list[str], /, **fields: Any
    ) -> str:
        node = helper.make_node(op, inputs, outputs, name=outputs[0], domain=domain)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in fields.items())
        self._nodes.append(node)
        return outputs[0]

    def bias(self, module: str) -> Array:
        """A module's bias, without the part of a key's that does not rotate.

        That part adds the same to all of a query's scores, so it changes no result. Pythia's is
        20 times the rest of the key, and would take most of a narrow cache's precision.
        """
        values = self.weights.vector(f"{module}.bias")
        if module.endswith(".key"):
            layer = self.weights.spec.layers[int(module.split(".")[1])]
            if layer.rotary is not None and not layer.qk_norm and layer.score_cap is None:
                turns = np.arange(len(values)) % layer.head_size < 2 * len(layer.rotary)
                return values * turns
        return values

    def take_last(self, count: int) -> list[NodeProto]:
        taken, self._nodes = self._nodes[-count:], self._nodes[:-count]
        return taken

    def constant(self, name: str, values: Array) -> str:
        self.initializers[name] = numpy_helper.from_array(values, name)
        self.step_bytes += values.nbytes
        return name

    def next_offset(self, gap: int = 0) -> int:
        """Where a tensor can start, leaving `gap` bytes for one that starts at `next_offset()`."""
        return sum(size + -size % _ALIGNMENT for size in (self._file.seek(0, 2), gap))

    def put(self, offset: int, values: Array) -> int:
        """Write part of a tensor, and return where its next part goes."""
        self._file.seek(offset)
        return offset + self._file.write(np.ascontiguousarray(values).view(np.uint8).data)

    def external(self, name: str, dtype: np.dtype[Any], shape: Sequence[int], offset: int) -> int:
        """Name a tensor in the file, and return its size in bytes."""
        tensor = TensorProto(
            name=name,
            data_type=helper.np_dtype_to_tensor_dtype(dtype),
            dims=shape,
            data_location=TensorProto.EXTERNAL,
        )
        length = math.prod(shape) * dtype.itemsize
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.initializers[name] = tensor
        return length

    def save(
        self,
        path: Path,
        step: Mapping[str, Dimensions],
        results: Dimensions,
        caches: Mapping[str, Dimensions],
        kv_dtype: np.dtype[Any],
    ) -> None:
        """Write the graph. Each cache is an input `past.NAME` and an output `present.NAME`."""

        def declare(
            prefix: str, kind: int, shapes: Mapping[str, Dimensions]
        ) -> list[ValueInfoProto]:
            return [helper.make_tensor_value_info(prefix + n, kind, s) for n, s in shapes.items()]

        kv = helper.np_dtype_to_tensor_dtype(kv_dtype)
        logits = {"logits": [*results, self.weights.spec.vocab_size]}
        graph = helper.make_graph(
            self._nodes,
            "decoder",
            declare("", TensorProto.INT32, step) + declare("past.", kv, caches),
            declare("", TensorProto.FLOAT, logits) + declare("present.", kv, caches),
            list(self.initializers.values()),
        )
        domains = sorted({"", *(node.domain for node in self._nodes)})
        opsets = [helper.make_opsetid(domain, 1 if domain else 21) for domain in domains]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=10, producer_name="kvdecode"
        )
        path.write_bytes(model.SerializeToString())

    def manifest(self, graphs: dict[str, str], precision: str, head_size: int) -> Manifest:
        spec = self.weights.spec
        sizes = {name: math.prod(shape) for name, shape in spec.shapes().items()}
        return Manifest(
            graphs=graphs,
            precision=precision,
            fingerprint=self.weights.fingerprint(),
            vocab_size=spec.vocab_size,
            max_length=spec.max_length,
            short_length=spec.short_length,
            layers=len(spec.layers),
            kv_heads=spec.layers[0].kv_heads,
            head_size=head_size,
            parameters=sum(sizes.values()) - (sizes[HEAD] if spec.tied else 0),
            weight_bytes=self.step_bytes,
        )


@contextmanager
def new_graph(weights: Weights, precision: str, folder: Path) -> Iterator[GraphWriter]:
    """Yield a graph whose weights file is open in `folder`."""
    total = sum(math.prod(shape) for shape in weights.shapes.values() if len(shape) == 2)
    with (
        (folder / WEIGHTS_FILE).open("wb") as file,
        progress(f"Packing {precision} weights", total) as advance,
    ):
        yield GraphWriter(weights, file, advance)
