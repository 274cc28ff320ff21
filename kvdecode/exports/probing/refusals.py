"""Telling a decoder from the models that are often given in its place."""

from kvdecode.errors import ModelError
from kvdecode.exports.files.configs import Settings
from kvdecode.exports.probing.graph_index import GraphIndex, says
from kvdecode.exports.probing.guesses import Guess, token_input
from kvdecode.exports.probing.input_roles import TIME_NAMES, named_kind

_CURE = (
    "Give a decoder-only language model, such as GPT-2 or Llama, exported for the task "
    "text-generation-with-past."
)


class NotADecoderError(ModelError):
    def __init__(self, graph: GraphIndex, kind: str, evidence: str) -> None:
        super().__init__(f"{graph.path} is {kind}, and cannot generate text: {evidence}. {_CURE}")


def refuse_encoder_decoder(graph: GraphIndex, settings: Settings) -> None:
    kind = "part of an encoder-decoder model, like T5 or Whisper"
    for name in graph.inputs:
        if says(name, r"encoder|decoder_input_ids|cross"):
            raise NotADecoderError(graph, kind, f"it takes {name!r}")
    if settings.is_encoder_decoder:
        raise NotADecoderError(graph, kind, "its config.json says is_encoder_decoder")


def refuse_other_heads(graph: GraphIndex, reading: Guess, width: int) -> None:
    """Raise if the output is not a score for each token of the vocabulary."""
    tokens, output = token_input(reading.call), reading.call.output
    table = graph.table(tokens.name) if tokens.role == "ids" else None
    if table is not None and width != table.dims[0]:
        evidence = f"{output!r} has {width} values, not one for each of {table.dims[0]} tokens"
        if width == table.dims[-1]:
            raise NotADecoderError(graph, "an encoder, or a model without its head", evidence)
        if width < table.dims[0] / 2:
            raise NotADecoderError(graph, "a classifier or an encoder", evidence)
    if table is None and reading.call.last_only and not reading.presents:
        evidence = f"it has no cache, and {output!r} has one row for all of its input"
        raise NotADecoderError(graph, "a classifier or an encoder", evidence)


def bidirectional(graph: GraphIndex) -> ModelError:
    """Not final, unlike the others: a causal graph behaves so when its mask is misread."""
    return ModelError(
        f"{graph.path} is an encoder, like BERT, and cannot generate text: "
        f"later tokens change the output for earlier ones. {_CURE}"
    )


def fixed_batch(graph: GraphIndex) -> ModelError | None:
    """Only for a graph that no reading runs, since the size might have counted tokens."""
    ports = [port for port in graph.inputs.values() if len(port.dims) >= 2]
    if not ports:
        return None
    tokens = next((port for port in ports if named_kind(port) in ("ids", "hidden")), ports[0])
    size = tokens.dims[1 if says(tokens.dims[0], TIME_NAMES) else 0]
    if isinstance(size, str) or size == 1 or any(size not in port.dims for port in ports):
        return None
    return ModelError(
        f"{graph.path} has a fixed batch size of {size}: it takes {tokens.name} "
        f"{list(tokens.dims)}. Export it again with a dynamic batch size, or one of 1."
    )


def fixed_cache_in_two_files(graph: GraphIndex, start: GraphIndex) -> ModelError:
    return ModelError(
        f"{graph.path} has a cache of fixed size, which {start.path.name} cannot start. Move "
        f"{start.path.name} out of the folder, so that {graph.path.name} reads the prompts too, "
        "or export the model again with dynamic lengths."
    )
