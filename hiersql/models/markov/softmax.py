"""The weights of a conditional logit model, by the Gauss-Newton method."""

import numpy as np

from hiersql.utils import parallel, timeout

# The loss is (1 - p ** _FOCUS) / _FOCUS for a target of the probability p (Zhang and Sabuncu, 2018). Unlike -log(p),
# it hardly depends on the targets that are far below the top of a list.
_FOCUS = 0.2
# The penalty holds a weight to its initial value as firmly as this many examples would.
_PENALTY = 10.0
# The penalty on the logarithms of the mixture's weights.
_MIXTURE_PENALTY = 1.0
_MAX_ITERATIONS = 12
_MIN_IMPROVEMENT = 3e-4
# The Hessian only steers the search, so it is estimated from this many examples.
_HESSIAN_EXAMPLES = 1000


def fit_softmax_weights(
    features: np.ndarray, offsets: np.ndarray, initial_weights: np.ndarray, mixture_columns: np.ndarray
) -> np.ndarray:
    """Return the weights with which softmax(logits + offsets) best predicts each example's first candidate.

    `features` has the shape (example_count, candidate_count, feature_count), and is overwritten. A logit is the
    weighted sum of the features, where the last one is replaced by log(1 + the weighted sum of `mixture_columns`).
    Those are not negative, and their weights stay positive.
    """
    example_count, _, feature_count = features.shape
    rows = features.reshape(-1, feature_count)
    components = np.ascontiguousarray(rows[:, mixture_columns].T)
    rows[:, mixture_columns] = 0
    stride = max(example_count // _HESSIAN_EXAMPLES, 1)
    sample = np.ascontiguousarray(features[::stride])
    penalties = _PENALTY * (sample.var(axis=1).mean(axis=0, dtype=np.float64) + 1e-4)
    penalties[mixture_columns], penalties[-1] = _MIXTURE_PENALTY, _PENALTY
    # The parameters are the weights, or for the mixture their logarithms.
    initial = initial_weights.copy()
    initial[mixture_columns] = np.log(initial[mixture_columns])
    parameters = best_parameters = initial
    best_loss = np.inf
    with parallel.limit_blas_to_one_thread():
        for _ in range(_MAX_ITERATIONS):
            timeout.check_deadline(timeout.get_deadline())
            weights = parameters.astype(np.float32)
            mixture_weights = np.exp(weights[mixture_columns])
            mixture = 1 + mixture_weights @ components
            log_mixture = np.log(mixture)
            logits = (rows @ weights + weights[-1] * log_mixture).reshape(offsets.shape) + offsets
            logits -= logits.max(axis=1, keepdims=True)
            probabilities = np.exp(logits)
            totals = probabilities.sum(axis=1, keepdims=True)
            probabilities /= totals
            example_weights = np.exp(_FOCUS * (logits[:, :1] - np.log(totals)))
            shift = parameters - initial
            loss = (1 - example_weights).sum(dtype=np.float64) / _FOCUS + penalties @ shift**2 / 2
            if not loss < best_loss:
                parameters = (parameters + best_parameters) / 2
                continue
            is_converged = best_loss - loss < _MIN_IMPROVEMENT * example_count
            best_loss, best_parameters = loss, parameters
            if is_converged:
                break
            # The logits' derivatives by the parameters of the mixture and by the last one.
            derivatives = np.vstack(
                [components * (weights[-1] * mixture_weights[:, None]) / mixture, log_mixture]
            )
            columns = [*mixture_columns, -1]
            sample[..., columns] = np.moveaxis(derivatives.reshape(-1, *offsets.shape)[:, ::stride], 0, -1)
            sample_probabilities = probabilities[::stride]
            deviations = sample - sample_probabilities[:, None, :] @ sample
            deviations *= np.sqrt(sample_probabilities * example_weights[::stride])[..., None]
            deviations = deviations.reshape(-1, feature_count)
            hessian = (deviations.T @ deviations) * (example_count / len(sample)) + np.diag(penalties)
            probabilities[:, 0] -= 1
            residuals = (probabilities * example_weights).ravel()
            gradient = residuals @ rows
            gradient[columns] = derivatives @ residuals
            parameters = parameters - np.linalg.solve(hessian, gradient + penalties * shift)
    best_parameters[mixture_columns] = np.exp(best_parameters[mixture_columns])
    return best_parameters
