"""`load`: from a model's name to a running engine."""

import errno
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from kvgrove import system
from kvgrove.backends.base import LoadedModel, LoadOptions, Variant, read_rope_scaling
from kvgrove.backends.cpu.load import LoadedOnCpu
from kvgrove.backends.draft import check_draft_name, open_draft
from kvgrove.cache.tree import Budget
from kvgrove.checkpoint.reader import names_gguf
from kvgrove.checkpoint.weight_cache import WeightCache
from kvgrove.checks import byte_size, choice, flag, refuse, whole_number
from kvgrove.engine import Engine
from kvgrove.errors import Error, InvalidRequest, ModelError
from kvgrove.extras import install_hint
from kvgrove.models.settings import Unsupported
from kvgrove.runtime.draft_model import DraftModel
from kvgrove.runtime.instance import Instance
from kvgrove.runtime.loop import Loop
from kvgrove.text.load import read_given_template, read_given_tokenizer
from kvgrove.tiers.stack import Places, open_tiers
from kvgrove.tiers.valkey.address import Address, SecretUrl, read_address

_LARGEST_CHUNK = 2**20
_MOST_THREADS = 1024


@runtime_checkable
class _HasArena(Protocol):
    """A loaded model that takes all of `memory` at once, and so decides how much that is."""

    def arena_size(self, asked: int | None) -> int: ...


def load(
    model: str | os.PathLike[str] | Any,
    *,
    memory: int | str | None = None,
    context_size: int | None = None,
    chunk_size: int | None = None,
    threads: int | None = None,
    precision: Literal["auto", "portable"] = "auto",
    speculate: bool = True,
    draft: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    disk: int | str = "10GB",
    cache_url: str | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    backend: Literal["auto", "native", "transformers"] = "auto",
    device: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    today: date | None = None,
    layers: Sequence[int] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    steer: Mapping[int, Any] | str | os.PathLike[str] | None = None,
) -> Engine:
    """Load a model from a hub name, a folder, a GGUF file or "ollama:NAME:TAG".

    `model` may also be a transformers model that is already loaded.

    Args:
        memory: The most KV state in memory, as bytes or like "2GiB". It is taken only as needed.
            By default, a quarter of the free RAM, or more if one full context needs it.
            The native backend on a card takes it at once: by default what is free, less a margin.
        context_size: The longest sequence. By default the model's, after RoPE scaling. For a
            config's own longrope or dynamic RoPE, it is the length before that stretches.
        chunk_size: The most tokens in one forward pass.
        threads: By default, the physical cores that this process may use.
        precision: "auto" is the fastest on this CPU; "portable" gives the same bits on every CPU.
        speculate: Draft tokens from the prompt and the cache. This changes speed only.
        draft: A smaller model with the same tokens, to guess tokens ahead. This changes speed only.
        cache_dir: A folder for the disk tier, which keeps state for other processes. On a CPU it
            also keeps the packed weights, so that later loads are quick.
        disk: The size of that tier. Packed weights may take as much again.
        cache_url: A Valkey or Redis server that machines share, like "valkey://:password@host".
        rope_scaling: As in config.json, such as {"rope_type": "linear", "factor": 4}.
        quantize: Pack the weights of a safetensors checkpoint as "int8" or "int4".
        backend: "auto" is native where it can be, and warns if it must use transformers. On a card,
            the native kernels must first pass a check, which runs once and is remembered.
        device: A torch device, such as "cuda". By default the CPU, or where a loaded model is.
        tokenizer: From transformers or tokenizers, or a folder. A loaded model needs it.
        revision: A commit, tag or branch of a model on the hub. By default the cached one, or else
            the newest.
        chat_template: A Jinja file that replaces the model's template.
        today: The date that chat templates get. By default a chat gets the day on which it is
            made, and labelling gets a fixed date.
        layers: The layers to run, in order, such as [*range(20), *range(10, 30)].
        adapter: The folder of a LoRA adapter, as PEFT saves it.
        steer: Vectors to add to hidden states, or a control vector's file. See `Engine.variant`.
    """
    cache_url = SecretUrl(cache_url) if isinstance(cache_url, str) else cache_url
    address = None if cache_url is None else read_address(cache_url)
    limit = None if memory is None else byte_size("memory", memory)
    if context_size is not None:
        context_size = whole_number("context_size", context_size, 1)
    if chunk_size is not None:
        chunk_size = whole_number("chunk_size", chunk_size, 1)
    threads = system.physical_cores() if threads is None else threads
    threads = whole_number("threads", threads, 1, _MOST_THREADS)
    portable = choice("precision", precision, ("auto", "portable")) == "portable"
    speculate, disk = flag("speculate", speculate), byte_size("disk", disk)
    check_draft_name(draft)
    if cache_dir is not None and (not isinstance(cache_dir, str | os.PathLike) or cache_dir == ""):
        raise refuse("cache_dir", cache_dir, "the path of a folder")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise refuse("revision", revision, "a commit, tag or branch on the hub, as a str")
    if today is not None and not isinstance(today, date):
        raise refuse("today", today, "a datetime.date")
    today = today.date() if isinstance(today, datetime) else today
    template = None if chat_template is None else read_given_template(chat_template)
    options = LoadOptions(
        context_size,
        threads,
        portable,
        read_rope_scaling(rope_scaling),
        None if quantize is None else choice("quantize", quantize, ("int8", "int4")),
        device,
        None if tokenizer is None else read_given_tokenizer(tokenizer),
        revision,
        None
        if cache_dir is None
        else WeightCache(Path(os.path.expanduser(cache_dir)).absolute(), disk),
    )
    choice("backend", backend, ("auto", "native", "transformers"))
    if address is not None and isinstance(model, str | os.PathLike):
        _check_store(address)
    with _naming_limits(threads):
        loaded = _open(model, backend, options)
        opener = partial(_open, draft, "native")
        drafter = None if draft is None else open_draft(draft, loaded, options, opener)
    if template is not None:
        loaded.tokenizer.replace_chat_template(template)
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
    else:
        name = getattr(model, "name_or_path", None) or type(model).__name__
        for keyword, tier, given in (
            ("cache_dir", "disk", cache_dir),
            ("cache_url", "shared", address),
        ):
            if given is not None:
                warnings.warn(
                    f"{keyword} is ignored for a loaded model, whose weights can change. "
                    f"Give the model's name or folder to use the {tier} tier.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        cache_dir = address = None

    budget = Budget(_memory_limit(loaded, limit))
    loop = Loop(budget, min(chunk_size or loaded.chunk_size, _LARGEST_CHUNK))
    loop.start()
    try:
        whole = Variant(tuple(range(loaded.layer_count)), options.rope_scaling)
        variant = whole.changed(layers, adapter, steer=steer)
        if template is not None and variant.adapter is not None:  # The caller's template wins.
            variant = replace(variant, adapter=replace(variant.adapter, chat_template=None))
        tiers = partial(open_tiers, Places(name, cache_dir, disk, address))
        instance = Instance(name, loaded, variant, loop, speculate, tiers, today=today).start()
        loop.drafter = None if drafter is None else DraftModel(drafter, loaded, loop)
        return Engine(instance)
    except BaseException:
        loop.close()
        raise


def _memory_limit(loaded: LoadedModel, asked: int | None) -> int:
    if isinstance(loaded, _HasArena):
        return loaded.arena_size(asked)
    free, total = loaded.free_and_total_memory()
    # Under `ulimit -v` all of it counts at once, and a hybrid reserves it twice.
    reservable = system.free_address_space()
    if asked is not None:
        return min(asked, total, reservable * 3 // 4)
    return min(max(free // 4, min(loaded.context_bytes, free * 3 // 4), 64 << 20), reservable // 3)


@contextmanager
def _naming_limits(threads: int) -> Iterator[None]:
    """A block in which a limit of the system gives an `Error` with a remedy."""
    try:
        yield
    except MemoryError as error:
        raise Error(
            f"The system has no memory left for the model ({error}). Free some, raise "
            "`ulimit -v`, or choose a smaller model."
        ) from None
    except RuntimeError as error:  # From Python's threads, or from the core's.
        if not any(text in str(error) for text in ("start new thread", os.strerror(errno.EAGAIN))):
            raise
        raise Error(
            f"The system would not start threads={threads} ({error}). Ask for fewer, or raise "
            "its limits on processes and memory (`ulimit -u`, `ulimit -v`, a container's pids)."
        ) from None


def _check_store(address: Address) -> None:
    """A wrong password is an error. A store that is down is not, so that engines can start."""
    from kvgrove.tiers.valkey.tier import check_server

    try:
        check_server(address)
    except OSError as error:
        warnings.warn(
            f"cannot reach the shared store at {address.place} ({error}). Prefixes will be "
            "computed until it answers. Check that it runs, and whether it expects TLS (valkeys://).",
            RuntimeWarning,
            stacklevel=3,
        )


def _open(model: Any, backend: str, options: LoadOptions) -> LoadedModel:
    """Choose the backend, and read the weights for it."""
    _check_model(model, options)
    refusal = _never_native(model, options)
    if refusal and backend == "native":
        raise InvalidRequest(refusal)
    if refusal or backend == "transformers":
        return _open_transformers(model, options)
    try:
        return _open_natively(model, options, chosen=backend == "native")
    except Unsupported as error:
        return _fall_back(model, backend, options, error)


def _check_model(model: Any, options: LoadOptions) -> None:
    if isinstance(model, str | os.PathLike):
        return
    if not hasattr(model, "named_modules"):
        raise ModelError(
            f"A model given as {type(model).__name__} is unsupported. Give a hub name, a folder, "
            "a GGUF file or a loaded transformers model."
        )
    if options.revision is not None:
        raise InvalidRequest("revision is for a model on the hub, not a loaded one. Omit it.")


def _never_native(model: Any, options: LoadOptions) -> str | None:
    """Why only the transformers backend takes this request, whatever the model's family."""
    if not isinstance(model, str | os.PathLike):
        return "The native backend does not take a loaded model. Omit backend='native'."
    if _device_kind(options) not in ("cpu", "cuda"):
        return f"The native backend does not take device={options.device!r}. Omit backend='native'."
    if _device_kind(options) == "cuda" and options.portable:
        return "The native backend has precision='portable' only on the CPU. Omit it, or device."
    return None


def _open_natively(
    model: str | os.PathLike[str], options: LoadOptions, chosen: bool
) -> LoadedModel:
    """`chosen` says that the caller asked for the native backend by name."""
    if _device_kind(options) == "cpu":
        return LoadedOnCpu(model, options)
    try:
        from kvgrove.backends.cuda.load import LoadedOnCard
        from kvgrove.selftest.verdict import approve
    except ImportError as error:
        raise (InvalidRequest if chosen else Unsupported)(
            f"The native backend needs torch and Triton on a card ({error}). "
            f"{install_hint('cuda')}."
        ) from None
    return LoadedOnCard(model, options, chosen, partial(approve, options))


def _fall_back(model: Any, backend: str, options: LoadOptions, reason: Unsupported) -> LoadedModel:
    """Take transformers with a warning, unless the request rules it out."""
    if _only_native(model, options):
        raise reason
    if not _has_transformers():
        raise ModelError(f"{reason} Try backend='transformers'. {install_hint('torch')}") from None
    if backend == "native" or options.portable:  # Both ask for exact bits.
        raise ModelError(f"{reason} Try backend='transformers'.") from None
    try:
        loaded = _open_transformers(model, options)
    except ModelError as error:
        raise ModelError(f"{reason} Nor can the transformers backend run it. {error}") from None
    warnings.warn(
        f"{reason} So this model runs on the transformers backend, which is slower and not exact. "
        "backend='transformers' chooses it without this warning.",
        RuntimeWarning,
        stacklevel=4,
    )
    return loaded


def _open_transformers(model: Any, options: LoadOptions) -> LoadedModel:
    if needs := _only_native(model, options):
        raise InvalidRequest(
            f"{needs} needs the native backend, which runs a named model. "
            "The transformers backend cannot give it."
        )
    if not _has_transformers():
        raise ModelError(
            f"The transformers backend needs torch and transformers. {install_hint('torch')}"
        )
    from kvgrove.backends.transformers.load import LoadedInTransformers

    return LoadedInTransformers(model, options)


def _only_native(model: Any, options: LoadOptions) -> str | None:
    if isinstance(model, str | os.PathLike) and names_gguf(model):
        return "A GGUF file"
    if options.quantize is not None:
        return f"quantize={options.quantize!r}"
    return None


def _device_kind(options: LoadOptions) -> str:
    return "cpu" if options.device is None else str(options.device).partition(":")[0]


def _has_transformers() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))
