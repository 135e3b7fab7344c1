"""Changes a twin's hidden states between its layers, for steering and for the logit lens.

A twin shares its hooks with the caller's model, so it cannot take hooks of its own. These functions
wrap the twin's call of a layer instead, outside any hooks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvgrove.backends.transformers.plug import Plugged
from kvgrove.backends.transformers.twin import Module, make_twin, stack_name
from kvgrove.models.steering import Steering, check_steering

Change = Callable[[torch.Tensor], torch.Tensor]


def add_steering(twin: Module, steering: Steering) -> None:
    check_steering(steering, twin.config.get_text_config(decoder=True).hidden_size)
    for number, vector in steering.items():
        stack = twin.get_submodule(stack_name(twin))
        add = partial(_add, torch.tensor(vector, device=twin.device))
        if number == 0:
            stack[0]._call_impl = partial(_with_input, stack[0]._call_impl, add)
        else:
            layer = stack[number - 1]
            layer._call_impl = partial(_with_output, layer._call_impl, add)


def lens_logits(twin: Module, states: torch.Tensor) -> torch.Tensor:
    """The logits of hidden states, as if the last layer had given them.

    Families differ in their final norm, scale and cap. So the model's own code runs, with a single
    layer whose output is replaced.
    """
    short = make_twin(twin, [0])
    [layer] = short.get_submodule(stack_name(short))
    layer._call_impl = partial(_with_output, layer.forward, lambda own: states[None].to(own))

    def no_attention(query: Any, key: Any, value: Any, *_: object) -> torch.Tensor:
        return query.new_zeros((1, query.shape[2], query.shape[1], value.shape[3]))

    rows = torch.arange(len(states), device=twin.device)
    zeros = torch.zeros_like(rows)[None]
    return Plugged(short).logits(zeros, zeros, rows, no_attention).float()


def _add(vector: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    return (states + vector).to(states.dtype)


def _with_input(call: Callable[..., Any], change: Change, *arguments: Any, **keywords: Any) -> Any:
    if arguments:
        return call(change(arguments[0]), *arguments[1:], **keywords)
    return call(**keywords | {"hidden_states": change(keywords["hidden_states"])})


def _with_output(call: Callable[..., Any], change: Change, *arguments: Any, **keywords: Any) -> Any:
    output = call(*arguments, **keywords)
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)
