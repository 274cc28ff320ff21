"""From graphs that nothing is known about to a signature that runs have confirmed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.files.configs import Settings
from kvdecode.exports.probing import repairs
from kvdecode.exports.probing.cache_inputs import fixed_window
from kvdecode.exports.probing.capabilities import Probes, Step
from kvdecode.exports.probing.graph_index import GraphIndex, says
from kvdecode.exports.probing.guesses import Guess
from kvdecode.exports.probing.length_limit import length_limit
from kvdecode.exports.probing.longrope import Switch, study_switch
from kvdecode.exports.probing.numpy_runner import Array, NumpyRunner, Subject, sample_tokens
from kvdecode.exports.probing.refusals import refuse_encoder_decoder
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.exports.probing.search import Confirmed, Search
from kvdecode.exports.probing.tolerance import Noise, expected_noise
from kvdecode.graphs.signature import Call, Signature

_DEFAULT_LENGTH = 4096
_LONGEST_CHOSEN_WINDOW = 2048
"""For a cache that is written in place and may have any size. Each run pays for all of it."""


@dataclass(frozen=True)
class Probed:
    signature: Signature
    pieces: list[RepairedGraph]
    notes: list[str]
    length_is_known: bool


def probe(graphs: list[GraphIndex], settings: Settings, threads: int) -> Probed:
    """`graphs` are the decoder's and, if it has two files, the one that starts a sequence."""
    refuse_encoder_decoder(graphs[0], settings)
    pieces = [RepairedGraph(graph, threads) for graph in graphs]
    main, *others = (Subject(piece.graph, piece.run) for piece in pieces)
    start = others[0] if others else None
    noise = expected_noise(main.graph)
    found = Search(main, start, noise).find(settings.sizes)

    limit = length_limit(found.reading, main, start, settings.max_length)
    reading = _settle_heads(found, pieces, noise)
    switch = study_switch(reading, pieces, limit and limit[0], noise, found.starts_with_many)
    why_limited = ""
    if held := _held(switch, settings, limit and limit[0]):
        limit, why_limited = (held[0], "a switch that cannot be followed"), held[1]
    length, source = limit or (_DEFAULT_LENGTH, "the default, since nothing states a limit")
    if reading.layout == "scattered" and not fixed_window(main.graph, reading.caches[0]):
        if length > _LONGEST_CHOSEN_WINDOW:
            length, source = _LONGEST_CHOSEN_WINDOW, "the size chosen for the cache"
        window = length + max(reading.call.fixed_tokens - 1, 0)
    else:
        window = reading.window
    reading = _normalise(reading, pieces)
    signature = Signature(
        layout=reading.layout,
        caches=reading.caches,
        call=_completed(reading.call, settings, switch),
        start=reading.start and _completed(reading.start, settings, switch),
        width=found.width,
        max_length=length,
        why_limited=why_limited,
        switch=switch.short_length if switch.inputs else None,
        window=window,
        least_past=reading.least_past,
        starts_with_many=found.starts_with_many or reading.layout == "none",
        caps_scores=any(_caps_scores(node) for graph in graphs for node in graph.nodes),
    )

    def rehearse(candidate: Signature, steps: Sequence[Step]) -> list[list[Array]]:
        return runtime.rehearse(candidate, [piece.session() for piece in pieces], steps)

    try:
        probes = Probes(main.graph, signature, rehearse, noise, found.noise)
    except ModelError as error:
        raise ModelError(
            f"{main.graph.path} runs a few tokens, but fails on a longer sequence: {error} "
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
    return Probed(signature, pieces, notes, length_is_known=bool(limit or window))


def _settle_heads(found: Confirmed, pieces: list[RepairedGraph], noise: Noise) -> Guess:
    reading = found.reading
    subject = Subject(pieces[0].graph, pieces[0].run)
    tokens, _ = sample_tokens(subject.graph, reading.call, 3)
    feeds = None
    if found.starts_with_many and not (reading.start or reading.call).fixed_tokens:
        feeds = NumpyRunner(reading, subject, None).feeds(tokens, starts=bool(reading.start))
    if reading.start:
        reading = replace(reading, start=pieces[1].settle_head(reading.start, feeds, noise.usual))
        feeds = None
        if not reading.call.fixed_tokens:
            feeds = NumpyRunner(reading, subject, None).feeds(tokens)
    return replace(reading, call=pieces[0].settle_head(reading.call, feeds, noise.usual))


def _normalise(reading: Guess, pieces: list[RepairedGraph]) -> Guess:
    """Edit the graphs until their presents are as the layout says."""
    caches, call = reading.caches, reading.call
    joins = reading.growth == "new only"
    window = reading.window if reading.layout == "rolling" and reading.growth != "shifted" else 0
    misnamed = reading.start and reading.start_presents != tuple(c.present for c in caches)
    if joins or window or misnamed:
        if joins or window:
            pieces[0].edit(lambda m: repairs.extend_presents(m, caches, joins=joins, window=window))
        else:
            names = {cache.present: repairs.extended(cache) for cache in caches}
            pieces[0].edit(lambda model: repairs.rename_outputs(model, names))
        final = [repairs.extended(cache) for cache in caches]
        if reading.start:
            start_names = dict(zip(reading.start_presents, final, strict=True))
            pieces[1].edit(lambda model: repairs.rename_outputs(model, start_names))
        renamed = (replace(c, present=name) for c, name in zip(caches, final, strict=True))
        reading = replace(reading, caches=tuple(renamed))
    if window:
        reading = replace(reading, call=replace(call, inputs=(*call.inputs, repairs.NEW_LENGTH)))
    return reading


def _held(switch: Switch, settings: Settings, limit: int | None) -> tuple[int, str] | None:
    """The length beyond which the logits could be wrong, and what to say of that."""
    if switch.inputs:
        return None
    if length := switch.short_length:
        cause = "its graph computes every token differently, in a way that a cache cannot follow"
    elif (length := settings.short_length) and length < (limit or math.inf):
        cause = (
            "its config asks for other rotary frequencies, and its graph does not switch to them"
        )
    else:
        return None
    return length, (
        f"This export is held to {length} tokens: in a longer sequence {cause} (LongRoPE or "
        "dynamic rotary scaling). For more, give the checkpoint that it was made from."
    )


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
    if found.reading.least_past:
        notes.append("The graph cannot take an empty past, so sequences start with a masked one.")
    return notes
