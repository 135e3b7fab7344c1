"""A second tree of modules over a model's weights, so that the model itself is never changed."""

import copy
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedConfig

from kvgrove.errors import ModelError

Module = Any


def make_twin(model: Module, layers: Sequence[int] | None = None) -> Module:
    """A copy of the modules and configs, in eval mode, that shares the tensors and the hooks."""
    configs: dict[int, Any] = {}
    twin = _twin_of(model, configs)
    config = twin.config.get_text_config(decoder=True)
    if layers is not None and list(layers) != list(range(config.num_hidden_layers)):
        name = stack_name(model)
        stack = model.get_submodule(name)
        picked = torch.nn.ModuleList([_twin_of(stack[layer], configs) for layer in layers])
        replace_module(twin, name, picked)
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = [kinds[layer] for layer in layers]
        config.num_hidden_layers = len(layers)
    return twin


def watch_changes(twin: Module) -> Callable[[], object]:
    """A function whose result changes when a weight is updated, and every time while hooks are on.

    A twin shares its hooks with the model, and a hook may do something else in each call.
    torch does not count updates through `.data`.
    """
    everywhere = torch.nn.modules.module
    hooks = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    for module in twin.modules():
        hooks += [module._forward_hooks, module._forward_pre_hooks]
    weights = [weakref.ref(each) for each in twin.parameters() if not each.is_inference()]
    # PEFT keeps each adapter's strength in a dict, which the twin shares too.
    strengths = [m.scaling for m in twin.modules() if isinstance(vars(m).get("scaling"), dict)]

    def version() -> object:
        if any(_is_users(hook) for each in hooks for hook in list(each.values())):
            return object()
        updates = sum(getattr(weight(), "_version", 0) for weight in weights)
        return updates, [dict(each) for each in strengths]

    return version


def _is_users(hook: object) -> bool:
    """False for the hooks that transformers leaves behind, which only record outputs."""
    return not str(getattr(hook, "__module__", "")).startswith("transformers.")


@contextmanager
def recording(twin: Module, layers: Collection[int]) -> Iterator[dict[int, torch.Tensor]]:
    """A block in which a forward pass leaves its hidden states, as transformers numbers them.

    `output_hidden_states` would install hooks for good, in the caller's model too.
    """
    found: dict[int, torch.Tensor] = {}

    def before(layer: int, _: Module, arguments: Any, keywords: Any) -> None:
        found[layer] = (arguments[0] if arguments else keywords["hidden_states"]).clone()

    def after(layer: int, _: Module, arguments: Any, output: Any) -> None:
        found[layer] = output[0]

    stack = twin.get_submodule(stack_name(twin)) if layers else []
    with ExitStack() as undo:
        for layer in layers:
            module = stack[layer] if layer < len(stack) else twin.get_decoder()
            for name in ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, getattr(module, name).copy())
            if layer < len(stack):
                module.register_forward_pre_hook(partial(before, layer), with_kwargs=True)
            else:
                module.register_forward_hook(partial(after, layer))
        yield found


def stack_name(model: Module) -> str:
    """The name of the list of decoder layers."""
    count, decoder = (
        model.config.get_text_config(decoder=True).num_hidden_layers,
        model.get_decoder(),
    )
    inside = {id(module) for module in decoder.modules()}
    for name, module in model.named_modules():
        if (
            isinstance(module, torch.nn.ModuleList)
            and len(module) == count
            and id(module) in inside
        ):
            return str(name)
    raise ModelError(
        f"{type(model).__name__} has no plain list of layers, so a variant cannot rearrange them."
    )


def replace_module(root: Module, name: str, module: Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(root.get_submodule(parent), child, module)


def _twin_of(module: Module, configs: dict[int, Any]) -> Module:
    twin = object.__new__(type(module))
    fields = vars(twin)
    fields.update(vars(module))
    for name, value in vars(module).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = copy.deepcopy(value, configs)
        elif isinstance(value, MethodType) and value.__self__ is module:
            fields[name] = MethodType(value.__func__, twin)
    # Compiled calls and accelerate's wrappers are bound to the original.
    fields.pop("_compiled_call_impl", None)
    if fields.pop("_hf_hook", None) is not None:
        fields.pop("forward", None)
    children = module._modules.items()
    fields.update(
        training=False,
        _parameters=dict(module._parameters),
        _buffers=dict(module._buffers),
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
        _modules={name: c if c is None else _twin_of(c, configs) for name, c in children},
    )
    return twin
