"""Search the readings of a graph for one that behaves as a decoder must.

A right reading gives the same outputs and caches whether tokens are fed at once or one by one,
lets earlier tokens matter, and has masks that hide what they block.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.exports.probing import refusals
from kvdecode.exports.probing.guesses import Guess, readings
from kvdecode.exports.probing.input_roles import mask_values
from kvdecode.exports.probing.numpy_runner import NumpyRunner, sample_tokens
from kvdecode.exports.probing.presents import pair_presents, pair_start
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.exports.probing.tolerance import Noise, distance
from kvdecode.graphs.signature import Call
from kvdecode.weights.rows import Array

_TOKENS = 5
_MOST_TRIED = 3000
_MOST_JUDGED = 20
_MOST_STARTS = 4
_DOUBT = 5.0
"""How much less likely a reading may be, and still replace one that works."""
_NO_EFFECT = 1e-6
_FIRST_CACHE_ROUNDING = 0.25
"""Dynamic int8 rounds the first cache only once, whereas a wrong position shows there in full."""


class _CacheDiffersError(ModelError):
    """A causal graph gave other outputs with its cache than without."""


@dataclass(frozen=True, kw_only=True)
class Confirmed:
    reading: Guess
    width: int
    starts_with_many: bool
    masks_hide: bool
    noise: float
    """The distance between feeding at once and one by one."""
    idle_states: int
    """So many are the same whatever the tokens, as when a misread mask shuts them all out."""

    @property
    def merit(self) -> tuple[int, bool, bool]:
        return -self.idle_states, self.starts_with_many, self.masks_hide

    @property
    def is_complete(self) -> bool:
        call = self.reading.call
        has_mask = any(given.role == "mask" for given in call.inputs)
        takes_all = self.starts_with_many or (self.reading.start or call).fixed_tokens == 1
        return takes_all and (self.masks_hide or not has_mask) and not self.idle_states


class Search:
    def __init__(self, pieces: list[RepairedGraph], noise: Noise) -> None:
        self._pieces, self._graph, self._noise = pieces, pieces[0].graph, noise
        self._start = pieces[1] if len(pieces) > 1 else None
        # This op takes a mask's sum for a length: it hides nothing, and a wrong sum is unsafe.
        self._sums_masks = "GroupQueryAttention" in self._graph.ops

    def find(self, sizes: tuple[int, ...]) -> Confirmed:
        best: Confirmed | None = None
        most_cost, judged = float("inf"), 0
        differing: Guess | None = None
        failure: ModelError | None = None
        objection: ModelError | None = None
        for cost, guess in itertools.islice(readings(self._graph, sizes), _MOST_TRIED):
            if cost > most_cost or judged >= _MOST_JUDGED:
                break
            if differing and (guess.caches, guess.states) != (differing.caches, differing.states):
                continue  # Its caches did run, so the fault lies elsewhere.
            try:
                candidates = list(self._completed(guess))
            except ModelError as error:
                failure = failure or error
                continue
            if self._start and not candidates:
                name = self._start.graph.path.name
                failure = failure or ModelError(f"the outputs of {name} do not begin its caches")
            for reading in candidates:
                try:
                    found = self._judge(reading)
                except refusals.NotADecoderError:
                    if best is None:
                        raise
                except ModelError as error:
                    objection = objection or error
                    # Any misreading that fails on several tokens would now pass as taking one.
                    if isinstance(error, _CacheDiffersError):
                        differing = guess
                else:
                    if differing and not found.starts_with_many:
                        continue
                    if best is None or found.merit > best.merit:
                        best, most_cost = found, min(most_cost, cost + _DOUBT)
                    if best.is_complete:
                        return best
            judged += 1
        if best is None:
            raise self._explain(objection or failure)
        return best

    def _completed(self, guess: Guess) -> Iterator[Guess]:
        """A guess with each way to pair its caches, fill its masks and start its sequences."""
        if self._start and guess.window:
            raise refusals.fixed_cache_in_two_files(self._graph, self._start.graph)
        for paired in pair_presents(guess, self._pieces[0]):
            for call in self._with_masks(paired.call):
                yield from self._with_start(replace(paired, call=call))

    def _with_masks(self, call: Call) -> Iterator[Call]:
        choices = [
            [replace(given, visible=v, blocked=b) for v, b in mask_values(given)]
            if given.role == "mask" and not (self._sums_masks and len(given.axes) == 2)
            else [given]
            for given in call.inputs
        ]
        return (replace(call, inputs=inputs) for inputs in itertools.product(*choices))

    def _with_start(self, reading: Guess) -> Iterator[Guess]:
        if self._start is None:
            yield reading
        elif reading.layout == "growing":
            plain = (r for _, r in readings(self._start.graph, ()) if r.layout == "none")
            for guess in itertools.islice(plain, _MOST_STARTS):
                for call in self._with_masks(guess.call):
                    yield from pair_start(replace(reading, start=call), self._start)

    def _judge(self, reading: Guess) -> Confirmed:
        try:
            return self._observe(reading)
        except refusals.NotADecoderError:
            raise
        except ModelError as error:
            if reading.layout != "growing" or reading.start or self._starts_empty(reading):
                raise
            tokens, _ = sample_tokens(self._graph, reading.call, _TOKENS)
            padded = [replace(reading, least_past=count) for count in (1, 2)]
            one, two = (self._trial(each).step(tokens) for each in padded)
            if distance(one, two) > self._noise.usual:
                raise ModelError(f"it takes neither an empty past nor padding ({error})") from None
            return self._observe(padded[0])

    def _starts_empty(self, reading: Guess) -> bool:
        tokens, _ = sample_tokens(self._graph, reading.call, 1)
        try:
            return bool(np.isfinite(self._trial(reading).feed(tokens)).all())
        except ModelError:
            return False

    def _observe(self, reading: Guess) -> Confirmed:
        tokens, others = sample_tokens(self._graph, reading.call, _TOKENS)
        stepped = self._trial(reading)
        rows = stepped.step(tokens)
        reading = self._with_output_shapes(reading, tokens)
        refusals.refuse_other_heads(self._graph, reading, rows.shape[-1])
        if reading.call.last_only and reading.call.fixed_tokens > 1:
            raise ModelError("it gives an output only for the last of a fixed number of tokens")
        finding = Confirmed(
            reading=reading,
            width=rows.shape[-1],
            starts_with_many=False,
            masks_hide=False,
            noise=0,
            idle_states=len(reading.states),
        )
        if not np.isfinite(rows).all() or not rows.std(axis=-1).any():
            return finding  # No probe means anything. The first request will name the bad layer.

        other = self._trial(reading)
        changed = other.step(np.concatenate([others[:-1], tokens[-1:]]))
        signal = distance(rows[-1:], changed[-1:])
        if signal < _NO_EFFECT:
            raise ModelError("earlier tokens have no effect on its output")
        noise = self._compare_with_whole(reading, tokens, stepped, rows, signal)
        if noise is None and reading.states and (reading.start or reading.call).fixed_tokens > 1:
            raise ModelError("it takes a fixed number of tokens, and padding reaches its state")
        if noise is None and reading.doubts_states:
            raise ModelError("no run, name or order tells which output continues which state")
        return replace(
            finding,
            starts_with_many=noise is not None,
            masks_hide=self._masks_hide(reading, tokens, others, signal),
            noise=noise or 0,
            idle_states=sum(map(np.array_equal, stepped.states.values(), other.states.values())),
        )

    def _with_output_shapes(self, reading: Guess, tokens: Array) -> Guess:
        """The reading, with what feeding two tokens at once shows of each call's output."""
        first = reading.start or reading.call
        if first.fixed_tokens == 1:
            return reading
        trial = self._trial(reading)
        try:
            rows = trial.feed(tokens[:2])
        except ModelError:
            return reading
        shape = trial.output_shape
        time_first = len(shape) == 3 and (shape[0] > 1 or (shape[1] == 1 and first.time_first))
        first = replace(first, last_only=len(rows) == 1, time_first=time_first)
        return replace(reading, start=first) if reading.start else replace(reading, call=first)

    def _compare_with_whole(
        self, reading: Guess, tokens: Array, stepped: NumpyRunner, rows: Array, signal: float
    ) -> float | None:
        """The distance from feeding the tokens at once, or None if the graph takes only one."""
        count = min((reading.start or reading.call).fixed_tokens or _TOKENS, _TOKENS)
        if count == 1:
            return None
        whole = self._trial(reading)
        try:
            got = whole.feed(tokens[:count])
        except ModelError:
            if reading.layout == "none":
                raise
            return None

        tolerance = min(self._noise.most, signal / (1.25 if self._noise.shares_scales else 2))
        noise = distance(rows[:count][-len(got) :], got)
        pairs = zip(stepped.cached(count), whole.cached(count), strict=True)
        drifts = [distance([one], [other]) for one, other in pairs] or [0]
        # On a shared scale, one outlier can swamp a layer or two of a graph that is right.
        is_rounding = self._noise.shares_scales and drifts[0] < _FIRST_CACHE_ROUNDING
        drift = np.median(drifts) if is_rounding else max(drifts)
        if noise <= tolerance and drift < self._noise.most:
            return noise if self._hands_over(reading, tokens[:count], rows, tolerance) else None
        if reading.states and reading.call.fixed_tokens:
            return None
        if reading.layout == "none":
            raise refusals.bidirectional(self._graph)
        if is_rounding:
            return None  # It may be rounding alone, and single tokens are rounded best.
        # A graph made for decoding alone may lack a causal mask, or give all tokens one position.
        first_rows = distance(rows[:1], got[:1]) if len(got) > 1 else 0
        sees_ahead = max(first_rows, distance(stepped.cached(1), whole.cached(1))) > tolerance
        if sees_ahead or any(given.role == "past_length" for given in reading.call.inputs):
            return None
        raise _CacheDiffersError(
            f"its outputs with the cache differ by {noise:.2%} from those without, as when a "
            "length was fixed while it was traced"
        )

    def _hands_over(self, reading: Guess, tokens: Array, rows: Array, tolerance: float) -> bool:
        """Whether feeding at once leaves the right state, also for fewer tokens than a convolution
        spans. Only what follows can tell, since a state may have cells that are never read.
        """
        for cut in {2, len(tokens) - 1} if reading.states and len(tokens) > 2 else ():
            trial = self._trial(reading)
            try:
                trial.feed(tokens[:cut])
                if distance(rows[cut : len(tokens)], trial.step(tokens[cut:])) > tolerance:
                    return False
            except ModelError:
                return False
        return True

    def _masks_hide(self, reading: Guess, tokens: Array, others: Array, signal: float) -> bool:
        if not any(given.role == "mask" for given in reading.call.inputs):
            return False
        if self._sums_masks or (reading.states and not reading.caches):
            return True
        one, other = (NumpyRunner(reading, self._pieces, blocked=1) for _ in range(2))
        one.step(tokens[:2])
        other.step(np.stack([tokens[0], others[1]]))
        other.states = dict(one.states)  # A mask need not keep a token out of these.
        return distance(one.step(tokens[2:3]), other.step(tokens[2:3])) <= signal / 1000

    def _trial(self, reading: Guess) -> NumpyRunner:
        return NumpyRunner(reading, self._pieces)

    def _explain(self, error: ModelError | None) -> ModelError:
        graph = self._graph
        if refusal := refusals.fixed_batch(graph):
            return refusal
        if str(error).startswith(str(graph.path)):
            return ModelError(str(error))
        shown = [f"{port.name} {port.dtype}{list(port.dims)}" for port in graph.inputs.values()][:8]
        return ModelError(
            f"{graph.path} could not be run as a decoder: "
            f"{str(error or 'its inputs are not tokens, positions, masks and state').strip()}. "
            f"It takes {', '.join(shown)}{', ...' if len(graph.inputs) > len(shown) else ''}. "
            "Export it again for the task text-generation-with-past, or give the checkpoint "
            "that it was made from."
        )
