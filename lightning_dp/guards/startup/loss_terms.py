"""Takes the normalisers out of a loss, so that masked, weighted and token means add up over examples as sums do.

A loss ends in operations that only scale and add its terms. A normaliser is one of those scales, however it is
written, so it is enough to follow them in the autograd graph and to replace the weight of each term by a fixed one.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from lightning_dp._compat.torch_internals import euclidean_norm, output_shape, takes_mean
from lightning_dp.engine.arithmetic import precise

# Paths multiply where sums are reused. Past this many, the loss is left unjudged.
_MOST_PATHS = 20_000


class FixedWeights:
    """Gives each kind of term the weight that it had when first seen, so that small terms stay small."""

    def __init__(self) -> None:
        self._sizes: dict[str, float] = {}

    def terms(self, loss: Tensor) -> dict[GradientEdge, Tensor]:
        """The terms of `loss`, each with the weights to differentiate it with."""
        fixed: dict[GradientEdge, Tensor] = {}
        for edge, weights in _weighted_terms(loss, through_rescaling=True):
            if not weights.any():
                continue
            divisor = _inner_divisor(edge.node)
            mean_size = float(precise(weights).norm(1) / weights.count_nonzero())
            size = self._sizes.setdefault(edge.node.name(), mean_size / divisor)
            fixed[edge] = fixed.get(edge, 0) + weights.sgn() * (size * divisor)
        return fixed


def term_kinds(loss: Tensor) -> dict[str, bool]:
    """The kinds of term that `loss` adds up, named for their last operation, and whether each has any weight."""
    kinds: dict[str, bool] = {}
    for edge, weights in _weighted_terms(loss, through_rescaling=False):
        is_empty = not all(output_shape(source).numel() for source in _inputs(edge.node))
        kinds[edge.node.name()] = kinds.get(edge.node.name(), False) or (bool(weights.any()) and not is_empty)
    return kinds


def _weighted_terms(loss: Tensor, through_rescaling: bool) -> Iterator[tuple[GradientEdge, Tensor]]:
    """The last nonlinear results on the way to `loss`, each with the derivative of `loss` by it."""
    paths = [(get_gradient_edge(loss), torch.ones_like(loss))]
    for _ in range(_MOST_PATHS):
        if not paths:
            return
        edge, weights = paths.pop()
        if not _inputs(edge.node):
            continue  # The path is linear all the way to a parameter, where examples are already added up.
        passed_on = _pass_on(edge, weights, through_rescaling)
        if passed_on is None:
            yield edge, weights
        else:
            paths += passed_on
    raise RuntimeError("The loss has too many terms to follow.")


def _pass_on(edge: GradientEdge, weights: Tensor, through_rescaling: bool) -> list[tuple[GradientEdge, Tensor]] | None:
    """The inputs of an operation with their weights, or None if it does more than scale and add them."""
    try:
        with torch.enable_grad():
            derivatives = edge.node(weights)  # type: ignore[operator]
    except (TypeError, RuntimeError):  # It has several outputs, or is a custom function.
        return None
    derivatives = derivatives if isinstance(derivatives, tuple) else (derivatives,)
    inputs = [
        (GradientEdge(node, index), derivative)
        for (node, index), derivative in zip(edge.node.next_functions, derivatives, strict=True)
        if node is not None and derivative is not None
    ]
    is_linear = not any(derivative.requires_grad for _, derivative in inputs)
    if not is_linear and not (through_rescaling and _only_rescales(edge)):
        return None
    return [
        (source, derivative.detach().to_dense().sum_to_size(output_shape(source)))
        for source, derivative in inputs
        if is_linear or _is_from_examples(source)
    ]


def _only_rescales(edge: GradientEdge) -> bool:
    """Whether a nonlinear operation applies a learnt weight, or is a function of one total, as a root of a mean is."""
    inputs = _inputs(edge.node)
    sources = [source for source in inputs if _is_from_examples(source)]
    if any(output_shape(source).numel() != output_shape(edge).numel() for source in sources):
        return False
    if len(sources) == 1 and len(inputs) > 1 and len(output_shape(edge)) <= 1:
        return True
    # Go by axes, not by size: a selection that happens to hold one row is no total.
    is_of_totals = not output_shape(edge) and not any(output_shape(source) for source in sources)
    return is_of_totals and (len(sources) == 1 or len(_totals(edge)) == 1)


def _totals(edge: GradientEdge) -> set[Node]:
    """The operations that reduce examples to the single numbers that `edge` is computed from."""
    totals, seen, waiting = set(), set(), [edge.node]
    while waiting:
        node = waiting.pop()
        for source in _inputs(node):
            if output_shape(source):
                if _is_from_examples(source):
                    totals.add(node)
            elif source.node not in seen:
                seen.add(source.node)
                waiting.append(source.node)
    return totals


def _is_from_examples(edge: GradientEdge) -> bool:
    """A model's outputs pass through matrices. A learnt weight of a task is computed from numbers and vectors alone."""
    seen, waiting = {edge}, [edge]
    while waiting:
        edge = waiting.pop()
        if len(output_shape(edge)) > 1:
            return True
        new = set(_inputs(edge.node)) - seen
        seen |= new
        waiting += new
    return False


def _inputs(node: Node) -> list[GradientEdge]:
    return [GradientEdge(source, index) for source, index in node.next_functions if source is not None]


def _inner_divisor(node: Node) -> float:
    """What a fused operation divides its gradient by: a loss by its count if it takes a mean, a norm by its value."""
    if takes_mean(node):
        return output_shape(_inputs(node)[0]).numel()
    return euclidean_norm(node) or 1.0
