"""What the tests of rewriting share."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from scipy.special import log_softmax

from kvdecode import LLM, runtime
from kvdecode.loading import load

DATA = Path(__file__).parents[1] / "data"


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 200, count).tolist()


def note(model, **options):
    """What `kvdecode inspect` says of the rewrite."""
    loaded = load(model, runtime.Options(**{"device": "cpu", "threads": 1} | options))
    with closing(loaded.runner):
        return loaded.notes[0]


def rewritten(model, **arguments):
    llm = LLM(model, device="cpu", threads=1, **arguments)
    assert llm.stats().runner == "paged", note(model)
    return llm


def divergence(expected, found):
    p, q = (log_softmax(np.asarray(rows, np.float64), axis=-1) for rows in (expected, found))
    return (np.exp(p) * (p - q)).sum(-1).mean()


class Editor:
    """Changes an export's graph, which is saved at the end of a `with`."""

    def __init__(self, folder):
        self._path = folder / "model.onnx"
        self._model = onnx.load(self._path)
        self.graph = self._model.graph

    def __enter__(self):
        return self

    def __exit__(self, *_):
        onnx.save(self._model, self._path)

    def nodes(self, op):
        return [node for node in self.graph.node if node.op_type == op]

    def set(self, node, **attributes):
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend(kept + [onnx.helper.make_attribute(*a) for a in attributes.items()])

    def change(self, name, function):
        tensor = next(each for each in self.graph.initializer if each.name == name)
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(function(values).astype(values.dtype), name))

    def append(self, node, text):
        """Put nodes in ONNX's syntax after one's first output. They compute `y` from `x`."""
        parsed = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
        names = {"x": "altered", "y": node.output[0]}
        node.output[0], place = names["x"], list(self.graph.node).index
        start = place(node) + 1
        for offset, each in enumerate(parsed):
            for ports in (each.input, each.output):
                ports[:] = [names.get(name, name) for name in ports]
            self.graph.node.insert(start + offset, each)
