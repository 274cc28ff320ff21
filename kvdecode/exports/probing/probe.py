"""From graphs that nothing is known about to a signature that runs have confirmed."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import onnx

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.files.configs import Settings, read_settings
from kvdecode.exports.files.export import Export
from kvdecode.exports.files.identity import fingerprint, stored_precision
from kvdecode.exports.probing import repairs
from kvdecode.exports.probing.cache_inputs import fixed_window
from kvdecode.exports.probing.capabilities import Probes
from kvdecode.exports.probing.graph_index import GraphIndex, says
from kvdecode.exports.probing.guesses import Guess
from kvdecode.exports.probing.length_limit import length_limit
from kvdecode.exports.probing.numpy_runner import NumpyRunner, sample_tokens
from kvdecode.exports.probing.refusals import refuse_encoder_decoder
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.exports.probing.search import Confirmed, Search
from kvdecode.exports.probing.switches import Switch, study_switch
from kvdecode.exports.probing.tolerance import Noise, expected_noise
from kvdecode.graphs.signature import Call, Signature
from kvdecode.progress import progress

_DEFAULT_LENGTH = 4096
_LONGEST_CHOSEN_WINDOW = 2048
"""For a cache that is written in place and may have any size. Each run pays for all of it."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    signature: Signature
    repairs: list[str]
    notes: list[str]
    """What the probes found, in words."""
    length_is_known: bool
    precision: str
    fingerprint: str


class Probed(NamedTuple):
    findings: Findings
    graphs: list[bytes]
    """As repaired."""
    sessions: list[runtime.Session]
    """Those that the probes ran on the CPU. There are none if the findings are from the cache."""


def probe(export: Export, threads: int) -> Probed:
    graphs = [GraphIndex.read(path, export.embedding) for path in export.graphs]
    settings = read_settings(export)
    refuse_encoder_decoder(graphs[0], settings)
    with progress("Probing the export", None):
        pieces = [RepairedGraph(graph, threads) for graph in graphs]
        signature, notes, length_is_known = _confirm(pieces, settings)
    findings = Findings(
        signature=signature,
        repairs=list(dict.fromkeys(text for piece in pieces for text in piece.repairs)),
        notes=notes,
        length_is_known=length_is_known,
        precision=stored_precision(export.graph),
        fingerprint=fingerprint(export),
    )
    return Probed(findings, [p.bytes for p in pieces], [p.session() for p in pieces])


def _confirm(pieces: list[RepairedGraph], settings: Settings) -> tuple[Signature, list[str], bool]:
    """Repair the pieces. Returns their signature, the notes, and whether a limit is known."""
    graph = pieces[0].graph
    noise = expected_noise(graph)
    found = Search(pieces, noise).find(settings.sizes)

    limit = length_limit(found.reading, pieces, settings.max_length)
    reading = _settle_heads(found, pieces, noise)
    switch = study_switch(reading, pieces, limit and limit[0], noise, found.starts_with_many)
    why_limited = ""
    if held := switch.held(settings.switch, limit and limit[0]):
        limit, why_limited = (held[0], "a switch that cannot be followed"), held[1]
    length, source = limit or (_DEFAULT_LENGTH, "the default, since nothing states a limit")
    if reading.layout == "scattered" and not fixed_window(graph, reading.caches[0]):
        if length > _LONGEST_CHOSEN_WINDOW:
            length, source = _LONGEST_CHOSEN_WINDOW, "the size chosen for the cache"
        window = length + max(reading.call.fixed_tokens - 1, 0)
    else:
        window = reading.window
    reading = _normalise(reading, pieces)
    signature = Signature(
        layout=reading.layout,
        caches=reading.caches,
        states=reading.states,
        call=_completed(reading.call, settings, switch),
        start=reading.start and _completed(reading.start, settings, switch),
        width=found.width,
        max_length=length,
        why_limited=why_limited,
        switch=switch.length if switch.inputs else None,
        window=window,
        least_past=reading.least_past,
        starts_with_many=found.starts_with_many or reading.layout == "none",
        caps_scores=any(_caps_scores(node) for piece in pieces for node in piece.graph.nodes),
    )
    try:
        probes = Probes(pieces, signature, noise, found.noise)
    except ModelError as error:
        raise ModelError(
            f"{graph.path} runs a few tokens, but fails on a longer sequence: {error} "
            "Export it again with dynamic lengths."
        ) from error
    signature = probes.improve(signature, switch.hazards)
    notes = [*_describe(found), *probes.notes, f"The limit of {length} tokens is from {source}."]
    if why_limited:
        notes.append(why_limited)
    elif signature.switch:
        notes.append(
            f"A sequence is long after {signature.switch} tokens. "
            "Unless max_length is within that, sequences take turns."
        )
    return signature, notes, bool(limit or window)


def _settle_heads(found: Confirmed, pieces: list[RepairedGraph], noise: Noise) -> Guess:
    reading = found.reading
    tokens, _ = sample_tokens(pieces[0].graph, reading.call, 3)

    def settled(piece: RepairedGraph, call: Call, takes_many: bool) -> Call:
        feeds = None
        if takes_many and not call.fixed_tokens and not call.last_only:
            feeds = NumpyRunner(reading, pieces).feeds(tokens, starts=piece is not pieces[0])
        return piece.settle_head(call, feeds, noise.usual)

    start = reading.start and settled(pieces[1], reading.start, found.starts_with_many)
    call = settled(pieces[0], reading.call, found.starts_with_many or bool(start))
    return replace(reading, call=call, start=start)


def _normalise(reading: Guess, pieces: list[RepairedGraph]) -> Guess:
    """Edit the graphs until their presents are as the layout says."""
    caches, call = reading.caches, reading.call
    joins = reading.growth == "new only"
    window = reading.window if reading.layout == "rolling" and reading.growth != "shifted" else 0
    final = [repairs.extended(present) for present in reading.presents]

    def rename(piece: RepairedGraph, presents: tuple[str, ...], first: int = 0) -> None:
        if names := dict(zip(presents[first:], final[first:], strict=True)):
            piece.edit(partial(repairs.rename_outputs, names=names))

    if joins or window:
        pieces[0].edit(partial(repairs.extend_presents, caches=caches, joins=joins, window=window))
        if reading.start:
            rename(pieces[0], reading.presents, len(caches))
        else:
            del final[len(caches) :]
    elif reading.start and reading.start_presents != reading.presents:
        rename(pieces[0], reading.presents)
    else:
        return reading
    if reading.start:
        rename(pieces[1], reading.start_presents)
    if window:
        reading = replace(reading, call=replace(call, inputs=(*call.inputs, repairs.NEW_LENGTH)))
    return reading.with_presents(final)


def _completed(call: Call, settings: Settings, switch: Switch) -> Call:
    """A graph that is given its causal mask cannot apply a window itself."""
    inputs = tuple(
        replace(given, sliding_window=settings.sliding_window)
        if given.role == "mask"
        and "new" in given.axes
        and (settings.every_layer_slides or says(given.name, "slid|local|window"))
        else given
        for given in call.inputs
    )
    return replace(call, inputs=(*inputs, *switch.inputs))


def _caps_scores(node: onnx.NodeProto) -> bool:
    return any(attribute.name == "softcap" and attribute.f for attribute in node.attribute)


def _describe(found: Confirmed) -> list[str]:
    if found.reading.layout == "none":
        notes = ["The graph is causal but has no cache, so each token recomputes its sequence."]
    elif found.starts_with_many:
        notes = [f"Feeding at once and token by token agree to {found.noise:.1e}."]
    else:
        notes = ["The graph takes one token at a time."]
    if count := len(found.reading.states):
        notes.append(f"State of a fixed size, in {count} of the inputs, is kept in slots.")
    if found.reading.least_past:
        notes.append("The graph cannot take an empty past, so sequences start with a masked one.")
    return notes
