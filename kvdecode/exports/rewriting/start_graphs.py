"""Decoders that start a sequence in another graph: a second file, or the other branch of an If.

The graph with a past says what the model is. The other must then turn out to be the same model.
"""

import copy
from dataclasses import replace

import numpy as np
from onnx import helper

from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.rewriting.decoder import recover
from kvdecode.exports.rewriting.refusal import require
from kvdecode.exports.rewriting.trace import Program
from kvdecode.graphs.signature import Signature
from kvdecode.weights.rows import slabs

_LONGEST_START = 1024
"""Without a past, a mask is a square of the length."""


def programs(graphs: list[GraphIndex], signature: Signature) -> tuple[Program, Program]:
    """The graph that continues a sequence, and the one that starts it, which may be the same."""
    flags = [given.name for given in signature.call.inputs if given.role == "has_past"]
    if flags and len(graphs) == 1:
        graphs = [_branch(graphs[0], flags[0], side) for side in ("then_branch", "else_branch")]
    if len(graphs) == 1:
        return (only := Program(graphs[0], signature)), only

    short = replace(signature, max_length=min(signature.max_length, _LONGEST_START))
    start = Program(graphs[1], replace(short, call=signature.start or signature.call), "starts")
    _check_alike(Program(graphs[0], short, "continues"), start)
    return Program(graphs[0], signature, "continues"), start


def _branch(graph: GraphIndex, flag: str, side: str) -> GraphIndex:
    readers = [node.op_type for node, _ in graph.consumers[flag]]
    model = copy.deepcopy(graph.model)
    places = [i for i, node in enumerate(model.graph.node) if flag in node.input]
    require(readers == ["If"] and places, f"its input {flag} does more than choose a branch")
    nodes, choice = list(model.graph.node), model.graph.node[places[0]]
    branch = next(each.g for each in choice.attribute if each.name == side)
    names = zip((output.name for output in branch.output), choice.output, strict=True)
    copies = [helper.make_node("Identity", [a], [b]) for a, b in names if a != b]
    nodes[places[0] : places[0] + 1] = [*branch.node, *copies]
    inputs = [each for each in model.graph.input if each.name != flag]
    tensors = [*model.graph.initializer, *branch.initializer]
    model.graph.CopyFrom(helper.make_graph(nodes, side, inputs, model.graph.output, tensors))
    return GraphIndex(model, graph.path, graph.data_folder)


def _check_alike(main: Program, start: Program) -> None:
    one, other = recover(main), recover(start)
    differs = "the graph that starts a sequence has another"
    require(one.spec == other.spec, f"{differs} architecture")
    for name, vector in one.vectors.items():
        require(np.array_equal(vector, other.vectors[name]), f"{differs} {name}")
    for name, part in one.matrices.items():
        for rows in slabs(*part.shape):
            ours, theirs = part.floats(*rows), other.matrices[name].floats(*rows)
            require(np.array_equal(ours, theirs), f"{differs} {name}")
            for program in (main, start):
                program.constants.release(ours.nbytes)
