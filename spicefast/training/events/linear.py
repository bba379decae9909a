"""Softmax regression on an event network's encoded inputs, for logs with too few cases for a network."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from spicefast.training.budget import Budget
from spicefast.training.events.encoding import InputEncoding
from spicefast_kernels import Array
from spicefast_kernels.events import tabular

_MAX_ITERATIONS = 150
_TOLERANCE = 1e-6
# The prior standard deviation of a numeric input's whole range, relative to that of a category.
_NUMERIC_RANGE_SCALE = 1.5
# A unit's bias is raised by this much, so that ReLU passes any logit, and the last layer lowers it again.
_LOGIT_SHIFT = 128


class LinearTrainer:
    def __init__(self, encoding: InputEncoding, inputs: Array) -> None:
        """`inputs` has the network inputs of each example."""
        self._encoding = encoding
        row_indices, weights, offsets = tabular.encode_inputs(inputs, encoding.to_kernel_encoding())
        shape = len(inputs), len(encoding.keys) + 1
        self._features = sparse.csr_array((weights.astype(np.float64), row_indices, offsets), shape)
        self._basis = _build_basis(encoding)

    def fit(
        self,
        rows: Array,
        classes: Array,
        class_count: int,
        penalty: float,
        initial: Array | None,
        budget: Budget,
    ) -> Array:
        """Return (keys + 1, class_count) parameters that fit the `classes` of the examples `rows`.

        `penalty` is that of the squared parameters, relative to the log-likelihood of all the examples.
        """
        features = self._features[rows]
        expected = np.eye(class_count)[classes]
        shape = features.shape[1], class_count
        # The last row is the bias, whose weak penalty only keeps an absent class finite.
        penalties = np.append(np.full(shape[0] - 1, penalty), 0.01)[:, None]

        def compute_objective(flat: Array) -> tuple[float, Array]:
            parameters = flat.reshape(shape)
            log_probs = log_softmax(features @ (self._basis @ parameters), axis=1)
            loss = (penalties * parameters**2).sum() - (log_probs * expected).sum()
            gradient = (
                self._basis.T @ (features.T @ (np.exp(log_probs) - expected)) + 2 * penalties * parameters
            )
            return loss / len(rows), gradient.ravel() / len(rows)

        def stop_if_expired(_: Array) -> None:
            if budget.is_expired():
                raise StopIteration

        start = np.zeros(shape) if initial is None else initial
        result = minimize(
            compute_objective,
            start.ravel(),
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_expired,
            options={"maxiter": _MAX_ITERATIONS, "ftol": _TOLERANCE},
        )
        return np.asarray(result.x).reshape(shape)

    def predict_proba(self, rows: Array, parameters: Array) -> Array:
        return np.asarray(np.exp(log_softmax(self._features[rows] @ (self._basis @ parameters), axis=1)))

    def export_layers(self, head_parameters: Sequence[Array], widths: Sequence[int]) -> list[Array]:
        """Return the three tables of a network of these `widths` that computes the same logits."""
        weights = self._centre_inputs(self._basis @ np.hstack(head_parameters))
        logit_count = weights.shape[1]
        tables = [
            np.zeros((size + 1, width))
            for size, width in zip([len(weights) - 1, *widths], widths, strict=False)
        ]
        tables[0][:, :logit_count] = weights
        tables[0][-1, :logit_count] += _LOGIT_SHIFT
        for table in tables[1:]:
            table[:logit_count, :logit_count] = np.eye(logit_count)
        tables[-1][-1, :logit_count] = -_LOGIT_SHIFT
        return tables

    def _centre_inputs(self, weights: Array) -> Array:
        """Move each input's mean effect into the bias, so that a missing input acts as an average one."""
        means: Array = np.asarray(self._features.mean(axis=0)).ravel()
        starts = self._encoding.starts
        for start, stop, input_type in zip(starts, starts[1:], self._encoding.kinds, strict=False):
            # An input that is sometimes missing in training has learned what that means.
            if input_type != tabular.COUNT and means[start:stop].sum() > 1 - 1e-6:
                mean_effect = means[start:stop] @ weights[start:stop]
                weights[start:stop] -= mean_effect
                weights[-1] += mean_effect
        return weights


def _build_basis(encoding: InputEncoding) -> sparse.csr_array:
    """Map parameters to table rows. A number's rows are cumulative sums, so that nearby values are alike."""
    blocks = []
    for start, stop, input_type in zip(encoding.starts, encoding.starts[1:], encoding.kinds, strict=False):
        if input_type == tabular.NUMBER and stop > start:
            blocks.append(np.tri(stop - start) * _NUMERIC_RANGE_SCALE / (stop - start) ** 0.5)
        elif stop > start:
            blocks.append(sparse.diags_array(encoding.scales[start:stop]))
    return sparse.csr_array(sparse.block_diag([*blocks, np.ones((1, 1))]))
