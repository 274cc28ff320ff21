"""What every back end's graph has in common: nodes, a file of weights, and a manifest."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kvdecode.files import read_digest
from kvdecode.graphs import sites
from kvdecode.graphs.manifest import WEIGHTS_FILE, KvDtype, Manifest, graph_file
from kvdecode.graphs.signature import Cache, Call, FixedState, Input, Layout, Signature
from kvdecode.models.modules import Linear, LookupTable, Module
from kvdecode.models.rotary import Rotary
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.progress import progress
from kvdecode.weights.interface import Weights
from kvdecode.weights.rows import Array

_ALIGNMENT = 4096


class GraphParts:
    """Nodes and their tensors. Large ones go to the file a piece at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self.initializers: dict[str, TensorProto] = {}
        self.nodes: list[NodeProto] = []
        self.step_bytes = 0
        self._file = file

    def node(
        self, domain: str, op: str, inputs: list[str], outputs: list[str], /, **fields: Any
    ) -> str:
        node = helper.make_node(op, inputs, outputs, name=outputs[0], domain=domain)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in fields.items())
        self.nodes.append(node)
        return outputs[0]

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


class GraphWriter(GraphParts):
    """A model's graph under construction."""

    def __init__(self, weights: Weights, file: BinaryIO, advance: Callable[[int], None]) -> None:
        super().__init__(file)
        self.weights = weights
        self.advance = advance
        """Call it with each count of matrix values that has been written."""
        self.rotaries: list[Rotary] = []
        """Those that the graph has tables for."""
        self.unused = 0
        """The parameters of the experts that a token does not choose."""
        self.settings: dict[str, str] = {}
        """As in `Manifest`."""
        self.sites: list[sites.Site] = []
        self.has_only_results = False
        """Whether the tokens whose logits are not wanted have been left behind."""

    def matrices(self, modules: Sequence[Linear]) -> list[str]:
        """Their weights' names. A head that the weights do not hold is the embedding."""
        return [m.weight if m.weight in self.weights.shapes else EMBEDDING for m in modules]

    def biases(self, modules: Sequence[Linear]) -> list[Array]:
        """One for each, or none at all."""
        biased = (module for module in modules if module.has_bias)
        return [self.weights.vector(m.bias) * np.resize(m.useful_bias, m.shape[0]) for m in biased]

    def site(self, modules: Sequence[Module], **fields: Any) -> None:
        """Note where an adapter of these modules would go."""
        is_lookup = isinstance(modules[0], LookupTable)
        widths = {module.name: module.shape[is_lookup] for module in modules}
        self.sites.append(
            sites.Site(
                modules=widths, is_lookup=is_lookup, of_results=self.has_only_results, **fields
            )
        )

    def signature(
        self,
        layout: Layout,
        inputs: Sequence[Input],
        caches: Sequence[Cache],
        states: Sequence[FixedState] = (),
    ) -> Signature:
        spec = self.weights.spec
        return Signature(
            layout=layout,
            caches=tuple(caches),
            states=tuple(states),
            call=Call(inputs=tuple(inputs), output="logits"),
            width=spec.vocab_size,
            max_length=spec.max_length,
            switch=max((max(rotary.tables()) for rotary in self.rotaries), default=0) or None,
            continues_with_many=True,
            batches=True,
        )

    def save(
        self,
        folder: Path,
        graphs: Mapping[KvDtype, Signature],
        precision: str,
        capturable: bool,
        words: bool = False,
    ) -> None:
        """Write a graph for each signature, and the manifest."""
        for kv_dtype, signature in graphs.items():
            graph_file(folder, kv_dtype).write_bytes(self._serialised(signature))
        (folder / sites.FILE_NAME).write_bytes(msgspec.json.encode(self.sites))
        spec = self.weights.spec
        sizes = {name: math.prod(shape) for name, shape in spec.shapes().items()}
        parameters = sum(sizes.values()) - (sizes[HEAD] if spec.tied else 0)
        matrices = {module for module in spec.modules.values() if isinstance(module, Linear)}
        Manifest(
            graphs=dict(graphs),
            precision=precision,
            fingerprint=self.weights.fingerprint(),
            digest=read_digest([folder / WEIGHTS_FILE]),
            parameters=parameters,
            work=parameters - self.unused,
            block_work=sum(math.prod(m.shape) for m in matrices) - sizes[HEAD] - self.unused,
            head_work=sizes[HEAD],
            weight_bytes=self.step_bytes,
            capturable=capturable,
            settings=self.settings,
            words=words,
        ).write(folder)

    def _serialised(self, signature: Signature) -> bytes:
        call, caches = signature.call, signature.caches
        inputs = [declared(given.name, given.dtype, given.axes) for given in call.inputs]
        inputs += [declared(cache.past, cache.dtype, _axes(signature, cache)) for cache in caches]
        rows = ["any"] if signature.layout == "paged" else ["batch", "any"]
        outputs = [declared(call.output, "float32", [*rows, signature.width])]
        outputs += [declared(c.present, c.dtype, _axes(signature, c)) for c in caches]
        for state in signature.states:
            axes: list[str | int] = ["slots", *state.shape]
            if signature.layout != "paged":
                axes = ["batch" if i == state.batch_axis else n for i, n in enumerate(state.shape)]
            inputs.append(declared(state.past, state.dtype, axes))
            outputs.append(declared(state.present, state.dtype, axes))
        graph = helper.make_graph(
            self.nodes, "decoder", inputs, outputs, [*self.initializers.values()]
        )
        domains = sorted({"", *(node.domain for node in self.nodes)})
        opsets = [helper.make_opsetid(domain, 1 if domain else 21) for domain in domains]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=10, producer_name="kvdecode"
        )
        return bytes(model.SerializeToString())


@contextmanager
def new_graph(weights: Weights, precision: str, folder: Path) -> Iterator[GraphWriter]:
    """Yield a graph whose weights file is open in `folder`."""
    total = sum(math.prod(shape) for shape in weights.shapes.values() if len(shape) == 2)
    with (
        (folder / WEIGHTS_FILE).open("wb") as file,
        progress(f"Packing {precision} weights", total) as advance,
    ):
        yield GraphWriter(weights, file, advance)


def _axes(signature: Signature, cache: Cache) -> list[str | int]:
    if signature.layout == "paged":
        slides = cache.window and any(i.role == "window_table" for i in signature.call.inputs)
        return ["window_pages" if slides else "pages", *cache.page_shape("page_tokens")]
    named = {cache.batch_axis: "batch", cache.time_axis: "cache_tokens"}
    return [named.get(axis, size) for axis, size in enumerate(cache.shape)]


def declared(name: str, dtype: str, axes: Sequence[str | int]) -> ValueInfoProto:
    """ONNX Runtime shares buffers between dimensions of one name, so only equal sizes share one."""
    dims = [f"{name}/{place}" if axis == "any" else axis for place, axis in enumerate(axes)]
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims
    )
