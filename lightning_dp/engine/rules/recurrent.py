"""Recurrent layers, unrolled into linear ones. Each weight is then one parameter with many uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dp.engine.rules.linear import whole_linear
from lightning_dp.engine.rules.registry import RULES, real_and_shared
from lightning_dp.engine.tape import Tape

#: The next state, from the projected input, the projected hidden vector and the state.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    enter, forget, candidate, emit = (from_input + from_hidden).chunk(4, dim=-1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = from_input.chunk(3, dim=-1), from_hidden.chunk(3, dim=-1)
    candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (keep_x + keep_h).sigmoid() * (state[0] - candidate),)


def _elman(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_hidden, _: (activation(from_input + from_hidden),)


def _whole_state(tape: Tape, state: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tape.whole(part) for part in ([state] if isinstance(state, Tensor) else state)]


def _one_step(cell: Cell, tape: Tape, input: Tensor, state: Any, *weights: Any) -> Any:
    if not real_and_shared(*weights):
        return NotImplemented
    (input_weight, hidden_weight), (input_bias, hidden_bias) = weights[:2], (*weights[2:], None, None)[:2]
    state = _whole_state(tape, state)
    from_input = whole_linear(tape, tape.whole(input), input_weight, input_bias)
    state = cell(from_input, whole_linear(tape, state[0], hidden_weight, hidden_bias), state)
    return tuple(map(tape.mapped, state)) if len(state) > 1 else tape.mapped(state[0])


def _sweep(
    cell: Cell, tape: Tape, inputs: Tensor, state: Sequence[Tensor], weights: list[Any], backwards: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """One layer in one direction, over [example, time, sequence, feature]."""
    input_weight, hidden_weight, input_bias, hidden_bias, *projection = weights
    steps, outputs = whole_linear(tape, inputs, input_weight, input_bias).unbind(1), []
    for from_input in reversed(steps) if backwards else steps:
        state = cell(from_input, whole_linear(tape, state[0], hidden_weight, hidden_bias), state)
        if projection:
            state = (whole_linear(tape, state[0], projection[0], None), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs, dim=1), state


def _all_steps(cell: Cell, tape: Tape, input: Tensor, *arguments: Any) -> Any:
    if packed := isinstance(arguments[2], Sequence):
        batch_sizes, initial, weights, has_bias, layers, dropout, training, bidirectional = arguments
        if len(batch_sizes) != len(input):  # One example holds several sequences.
            return NotImplemented
        hidden, batch_first = tape.whole(input).unsqueeze(2), False
    else:
        initial, weights, has_bias, layers, dropout, training, bidirectional, batch_first = arguments
        hidden = tape.whole(input).transpose(1, 2) if batch_first else tape.whole(input)
    if not real_and_shared(*weights):
        return NotImplemented
    directions, initial, finals = 1 + bidirectional, _whole_state(tape, initial), []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        inputs, outputs = F.dropout(hidden, dropout, training) if layer else hidden, []
        for direction in range(directions):
            index = layer * directions + direction
            own = list(weights[index * count : (index + 1) * count])
            if not has_bias:
                own = [*own[:2], None, None, *own[2:]]
            output, final = _sweep(cell, tape, inputs, [part[:, index] for part in initial], own, direction == 1)
            outputs.append(output)
            finals.append(final)
        hidden = torch.cat(outputs, dim=-1)
    hidden = hidden.squeeze(2) if packed else hidden.transpose(1, 2) if batch_first else hidden
    return tape.mapped(hidden), *(tape.mapped(torch.stack(part, dim=1)) for part in zip(*finals, strict=True))


for _name, _cell in {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _elman(torch.tanh),
    "rnn_relu": _elman(torch.relu),
}.items():
    RULES[getattr(torch, _name)] = partial(_all_steps, _cell)
    RULES[getattr(torch, f"{_name}_cell")] = partial(_one_step, _cell)
