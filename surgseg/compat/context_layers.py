"""The two classifiers in context models of formats 1 and 2: gradient-boosted trees and a GRU, both in NumPy."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_TREE_DEPTH = 6

Float32Array = NDArray[np.float32]
DecisionPaths = NDArray[np.intp]
"""(depth + 1, rounds, classes): the nodes that one sample visits in each tree of a forest."""


class Forest(NamedTuple):
    """The trees of one state. The field names are keys of the model file. A leaf is its own child.

    Attributes:
        feature: The input that each node splits on (nodes,).
        threshold: An input that is at most this goes left (nodes,).
        missing_left: Whether a NaN goes left (nodes,).
        left: The left child (nodes,).
        right: The right child (nodes,).
        value: The mean output of the training samples that reach the node (nodes,).
        roots: The root of each tree (rounds, classes).
    """

    feature: NDArray[np.int32]
    threshold: Float32Array
    missing_left: NDArray[np.bool_]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    value: Float32Array
    roots: NDArray[np.int32]


class GRUWeights(NamedTuple):
    """A dense layer, a GRU and a linear head. The field names are keys of the model file.

    The last column of each weight matrix is the bias. The GRU's rows are in torch's order: reset, update, new.

    Attributes:
        quantiles: Nine quantiles of each feature in the training data (9, features).
        dense: The input layer (width, 3 * features + 1).
        from_dense: The GRU's input weights (3 * width, width + 1).
        from_memory: The GRU's recurrent weights (3 * width, width + 1).
        logits: The head on the hidden state followed by the dense layer's output, with a row for each class of each
            state in turn (classes, 2 * width + 1).
    """

    quantiles: Float32Array
    dense: Float32Array
    from_dense: Float32Array
    from_memory: Float32Array
    logits: Float32Array


class MergedForests:
    """The forests of all states in one node table, as NumPy traverses many trees nearly as fast as a few.

    Args:
        forests: The forest of each state.
        input_count: The length of an input vector.
    """

    def __init__(self, forests: Sequence[Forest], input_count: int) -> None:
        node_offsets = accumulate((len(forest.value) for forest in forests), initial=0)
        roots, children = [], []
        for forest, offset in zip(forests, node_offsets, strict=False):
            roots.append(offset + forest.roots.astype(np.intp))
            children.append(offset + np.column_stack([forest.left, forest.right]).astype(np.intp))
        self._roots = np.concatenate(roots, axis=None)
        self._root_shapes = [forest.roots.shape for forest in forests]
        self._forest_ends = np.cumsum([forest.roots.size for forest in forests])
        self._children = np.concatenate(children, axis=None)  # a node's children are at 2 * node and 2 * node + 1
        self._split_inputs = np.concatenate([forest.feature for forest in forests], dtype=np.intp)
        self._thresholds = np.concatenate([forest.threshold for forest in forests])
        self._values = np.concatenate([forest.value for forest in forests])
        self._input_count = input_count
        # `find_paths` lays out the inputs twice: with NaN as -inf, which goes left, then as inf, which goes right.
        missing_left = np.concatenate([forest.missing_left for forest in forests])
        self._columns = np.where(missing_left, self._split_inputs, self._split_inputs + input_count)

    def find_paths(self, inputs: Float32Array) -> list[DecisionPaths]:
        """Traverse every tree.

        Args:
            inputs: One sample (inputs,).

        Returns:
            The decision paths in each forest.
        """
        is_missing = np.isnan(inputs)
        columns = np.concatenate([np.where(is_missing, -np.inf, inputs), np.where(is_missing, np.inf, inputs)])
        nodes = self._roots
        levels = [nodes]
        for _ in range(_MAX_TREE_DEPTH):
            goes_right = columns[self._columns[nodes]] > self._thresholds[nodes]
            nodes = self._children[2 * nodes + goes_right]
            levels.append(nodes)
        forest_paths = np.split(np.stack(levels), self._forest_ends[:-1], axis=1)
        return [paths.reshape(-1, *shape) for paths, shape in zip(forest_paths, self._root_shapes, strict=True)]

    def compute_logits(self, paths: DecisionPaths) -> NDArray[np.float64]:
        """Sum the leaf values of one forest.

        Args:
            paths: That forest's decision paths.

        Returns:
            The logits (classes,).
        """
        return self._values[paths[-1]].sum(axis=0, dtype=np.float64)

    def compute_attributions(self, paths: DecisionPaths, class_index: int) -> NDArray[np.float64]:
        """Attribute a logit to the inputs.

        Args:
            paths: One forest's decision paths.
            class_index: The class whose logit to attribute.

        Returns:
            The change in the logit due to the splits on each input (inputs,).
        """
        nodes = paths[..., class_index]
        split_inputs = self._split_inputs[nodes[:-1]]
        value_changes = np.diff(self._values[nodes], axis=0)
        sums = np.bincount(split_inputs.ravel(), weights=value_changes.ravel(), minlength=self._input_count)
        return sums.astype(np.float64, copy=False)


class GRURunner:
    """Runs the GRU over one video.

    Args:
        weights: The network's weights.
        class_counts: The number of classes of each state.
    """

    def __init__(self, weights: GRUWeights, class_counts: Sequence[int]) -> None:
        self._weights = weights
        self._state_slices = [slice(start, stop) for start, stop in pairwise(accumulate(class_counts, initial=0))]
        self._hidden = np.zeros(len(weights.dense), np.float32)

    def step(self, inputs: Float32Array) -> list[Float32Array]:
        """Advance by one time step.

        Args:
            inputs: The encoded features (3 * features,).

        Returns:
            The logits (classes,) of each state.
        """
        self._inputs = inputs
        self._dense = np.maximum(_apply_affine(self._weights.dense, inputs), 0)

        input_terms = _apply_affine(self._weights.from_dense, self._dense).reshape(3, -1)
        recurrent_terms = _apply_affine(self._weights.from_memory, self._hidden).reshape(3, -1)
        # The sigmoid; unlike exp, tanh cannot overflow.
        reset_gate, update_gate = 0.5 + 0.5 * np.tanh((input_terms[:2] + recurrent_terms[:2]) / 2)
        candidate = np.tanh(input_terms[2] + reset_gate * recurrent_terms[2])
        self._hidden = update_gate * self._hidden + (1 - update_gate) * candidate
        self._hidden_gradient = (1 - update_gate) * (1 - candidate**2)  # with respect to input_terms[2]

        logits = _apply_affine(self._weights.logits, np.concatenate([self._hidden, self._dense]))
        return [logits[rows] for rows in self._state_slices]

    def compute_attributions(self, state_index: int, class_index: int) -> Float32Array:
        """Attribute a logit of the last time step to the inputs, with the gates held fixed.

        Args:
            state_index: The state.
            class_index: The class whose logit, minus the mean of the state's logits, is attributed.

        Returns:
            Input times gradient (3 * features,).
        """
        head = self._weights.logits[self._state_slices[state_index], :-1]
        hidden_gradient, dense_gradient = (head[class_index] - head.mean(axis=0)).reshape(2, -1)
        candidate_weights = self._weights.from_dense[2 * len(self._hidden) :, :-1]
        dense_gradient = dense_gradient + (hidden_gradient * self._hidden_gradient) @ candidate_weights
        input_gradient = (dense_gradient * (self._dense > 0)) @ self._weights.dense[:, :-1]
        return input_gradient * self._inputs


def _apply_affine(weights: Float32Array, inputs: Float32Array) -> Float32Array:
    return weights[:, :-1] @ inputs + weights[:, -1]
