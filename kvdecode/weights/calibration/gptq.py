"""Round a matrix to int4 so that its outputs, rather than its values, change least.

With H the second moments of the inputs and H = L L', a row's error e costs |e L|^2. L is
triangular, so inputs can be rounded from last to first, each making up for the errors before it.
That is GPTQ's error feedback, without the inverse.
"""

import numpy as np

from kvdecode.weights.calibration.threads import Run, pieces
from kvdecode.weights.formats import BLOCK, INT4
from kvdecode.weights.quantise import RANGES, fitted_scales
from kvdecode.weights.rows import Array, Rows, all_finite

_PEAK_LEVELS = (*(-quarters / 4 for quarters in range(27, 41)), 6.5, 7, 7.5)
_PANEL = 192
_FITTED = 1 << 17
"""Values whose scales are searched at once, in the processor's cache."""
_OUTPUTS = 1536
"""Rounded at once: enough to outweigh the cost of a few numpy calls for each input."""
_GROUP = 64
"""Inputs that take the errors of all earlier groups in one matrix product."""


class Rounding:
    """For the matrices that read `inputs` [tokens, inputs]. Raises OverflowError if not finite.

    `damping` is how much the values themselves count, beside the outputs on these samples.
    """

    def __init__(self, inputs: Array, damping: float, run: Run) -> None:
        self._run = run
        moments = _second_moments(inputs, run)
        if not all_finite(moments):
            raise OverflowError
        # The largest inputs are rounded first, while most others are still free to make up for it.
        self._order = np.argsort(moments.diagonal(), kind="stable")
        moments = moments[np.ix_(self._order, self._order)].astype(np.float64)
        moments /= moments.diagonal().mean() or 1
        moments[np.diag_indices_from(moments)] += damping
        factor = np.linalg.cholesky(moments)
        self._costs = np.empty(len(factor), np.float32)
        self._costs[self._order] = factor.diagonal() ** 2
        factor /= factor.diagonal().copy()
        self._feedback = factor.T.astype(np.float32, order="C")

    def round(self, values: Array) -> Rows:
        """Quantise float32 [outputs, inputs]. Each output is independent of the others."""
        levels = np.empty(values.shape, np.int8)
        scales = np.empty((len(values), -(-values.shape[1] // BLOCK)), np.float16)

        def fit(outputs: slice) -> None:
            scales[outputs] = fitted_scales(values[outputs], self._costs, _PEAK_LEVELS)

        def fill(outputs: slice) -> None:
            levels[outputs] = self._levels(values[outputs], scales[outputs])

        self._run(fit, pieces(len(values), -(-_FITTED // values.shape[1])))
        self._run(fill, pieces(len(values), _OUTPUTS))
        return Rows(INT4, levels, scales)

    def _levels(self, values: Array, scales: Array) -> Array:
        low, high = RANGES[INT4]
        steps = scales.T.astype(np.float32, order="C")
        inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
        errors = values.T[self._order]  # An input's row holds its values until it is rounded.
        result = np.empty(errors.shape, np.int8)
        for group in reversed(pieces(len(errors), _GROUP)):
            wanted = errors[group] + self._feedback[group, group.stop :] @ errors[group.stop :]
            for at in reversed(range(group.start, group.stop)):
                column, done = self._order[at], slice(at + 1, group.stop)
                levels = wanted[at - group.start] + self._feedback[at, done] @ errors[done]
                levels *= inverses[column // BLOCK]
                result[column] = np.rint(levels, out=levels).clip(low, high, out=levels)
                errors[at] -= levels * steps[column // BLOCK]
        return result.T


def _second_moments(inputs: Array, run: Run) -> Array:
    size = inputs.shape[1]
    moments = np.empty((size, size), np.float32)

    def fill(panel: slice) -> None:
        product = inputs[:, panel].T @ inputs[:, : panel.stop]
        moments[panel, : panel.stop], moments[: panel.stop, panel] = product, product.T

    run(fill, reversed(pieces(size, _PANEL)))
    return moments
