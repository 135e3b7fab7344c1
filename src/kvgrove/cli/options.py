"""Flags that commands share, above all `-m` and the keywords of `load`."""

import functools
import inspect
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer

import kvgrove
from kvgrove import Engine, system
from kvgrove.cli.status import note
from kvgrove.errors import InvalidRequest
from kvgrove.tables.text_files import STDIN, read_text
from kvgrove.tiers.valkey.address import URL_VARIABLE, SecretUrl

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Command = Callable[..., None]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result's fields as JSON.")]
PromptArgument = Annotated[
    str, typer.Argument(metavar="PROMPT", show_default=False, help="The text, or - to read stdin.")
]
PrefixFlag = Annotated[
    str | None, typer.Option(metavar="FILE", help="Put this file's text before the prompt.")
]


@dataclass(frozen=True)
class EngineFlags:
    """The model and the keywords of `load` that a command line gave."""

    model: str
    keywords: Mapping[str, Any]

    def load(self) -> Engine:
        folder = self.keywords.get("cache_dir")
        is_new = folder is not None and not os.path.exists(os.path.expanduser(folder))
        engine = kvgrove.load(self.model, **self.keywords)
        if is_new and folder == system.cache_folder():
            note(
                f"Prompts are cached in {folder}, where their text can be read. "
                "--no-cache-dir turns that off."
            )
        return engine


def engine_flags(*, disk_by_default: bool) -> Callable[[Command], Command]:
    """Spell a command's parameter `flags: EngineFlags` as `-m` and the keywords of `load`."""
    folder = "the user's cache folder" if disk_by_default else "none"
    rope = 'As in config.json: \'{"rope_type": "linear", "factor": 4}\'.'
    group = [
        flag(
            "model",
            str,
            "NAME",
            "Hub name, folder or GGUF.",
            "--model",
            "-m",
            default=DEFAULT_MODEL,
        ),
        flag("revision", str, "NAME", "The commit, tag or branch of a hub model."),
        flag("chat_template", Path, "FILE", "A Jinja template, in place of the model's."),
        flag("tokenizer", str, "FOLDER", "Holds a tokenizer.json, in place of the model's."),
        flag("today", str, "DATE", "The date that chat templates get, such as 2026-01-31."),
        flag("memory", str, "SIZE", "Most KV state in memory, such as 512MB or 2GiB."),
        flag("context_size", int, "N", "Longest sequence. Default: the model's."),
        flag("chunk_size", int, "N", "Most tokens in one forward pass."),
        flag("threads", int, "N", "Default: the physical cores."),
        flag("precision", str, "NAME", "auto, or portable for the same bits on every CPU."),
        flag("speculate", bool, None, "Draft tokens; changes speed only.", default=True),
        flag("draft", str, "NAME", "A smaller model with the same tokens; changes speed only."),
        flag("rope_scaling", str, "JSON", rope),
        flag("layers", str, "LIST", "The layers to run, in order, such as 0-19,10-29."),
        flag("adapter", str, "FOLDER", "A LoRA adapter, as PEFT saves it."),
        flag("steer", str, "FILE", "A llama.cpp control vector. FILE:0.8 scales it."),
        flag("quantize", str, "NAME", "int8 or int4 weights, packed at load."),
        flag("backend", str, "NAME", "auto, native or transformers."),
        flag("device", str, "NAME", "Where the model runs, such as cuda. Default: the CPU."),
        flag("cache_dir", Path, "FOLDER", f"Folder of the disk tier. Default: {folder}."),
        flag("disk", str, "SIZE", "Size of the disk tier. Default: 10GB."),
        flag(
            "cache_url",
            str,
            "URL",
            "Valkey or Redis tier that machines share, such as valkey://host:6379.",
            envvar=URL_VARIABLE,
        ),
    ]
    if disk_by_default:
        group.append(flag("no_cache_dir", bool, None, "Keep no disk tier.", "--no-cache-dir"))
    return flag_group("flags", group, lambda given: _collect(given, disk_by_default))


def flag_group(
    name: str, group: list[inspect.Parameter], collect: Callable[[dict[str, Any]], object]
) -> Callable[[Command], Command]:
    """Show Typer `group` in place of the parameter `name`, which gets `collect(flags given)`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {member.name: arguments.pop(member.name) for member in group}
            given = {key: value for key, value in values.items() if value is not None}
            command(**arguments, **{name: collect(given)})

        signature = inspect.signature(command, eval_str=True)
        parameters = [p for p in signature.parameters.values() if p.name != name] + group
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def flag(
    name: str,
    kind: Any,
    metavar: str | None,
    help: str,
    *spellings: str,
    default: Any = None,
    **options: Any,
) -> inspect.Parameter:
    """Describe one flag of a group. The `options` are Typer's."""
    option = typer.Option(
        *spellings, metavar=metavar, help=help, show_default=default is not None, **options
    )
    value = kind | None if default is None else kind
    annotation: Any = Annotated[value, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _collect(keywords: dict[str, Any], disk_by_default: bool) -> EngineFlags:
    model = keywords.pop("model")
    if keywords.pop("no_cache_dir", False):
        if "cache_dir" in keywords:
            raise InvalidRequest("--cache-dir and --no-cache-dir contradict each other; give one.")
    elif disk_by_default and "cache_dir" not in keywords:
        keywords["cache_dir"] = system.cache_folder()
        if keywords["cache_dir"] is None:
            remedy = "Set HOME, or give --cache-dir or --no-cache-dir."
            warnings.warn(
                f"There is no home folder, so no disk tier is kept. {remedy}", stacklevel=1
            )
    for size in ("memory", "disk"):
        if keywords.get(size, "").isdecimal():
            keywords[size] = int(keywords[size])
    if "chat_template" in keywords:  # A replica has a current folder of its own.
        keywords["chat_template"] = keywords["chat_template"].expanduser().absolute()
    if (today := keywords.get("today")) is not None:
        try:
            keywords["today"] = date.fromisoformat(today)
        except ValueError:
            raise InvalidRequest(f"--today takes a date like 2026-01-31, not {today!r}.") from None
    for path in keywords.keys() & {"adapter", "steer", "tokenizer"}:
        keywords[path] = os.path.abspath(os.path.expanduser(keywords[path]))
    if "layers" in keywords:
        keywords["layers"] = _layers_flag(keywords["layers"])
    if "cache_url" in keywords:
        keywords["cache_url"] = SecretUrl(keywords["cache_url"])
    if "rope_scaling" in keywords:
        keywords["rope_scaling"] = json_flag("--rope-scaling", keywords["rope_scaling"])
    return EngineFlags(model, keywords)


def _layers_flag(text: str) -> list[int]:
    """Parse a list like "0-19,10-29", whose ranges include both ends."""
    layers: list[int] = []
    for run in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", run)
        if not (ends and (own := range(int(ends[1]), int(ends[2] or ends[1]) + 1))):
            raise InvalidRequest(
                f"--layers takes numbers and rising ranges, like 0-19,10-29, but has {run!r}."
            )
        layers += own
    return layers


def json_flag(flag: str, text: str) -> dict[str, Any]:
    """Parse the value of a flag that takes a JSON object."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{flag} takes a JSON object, and this is none: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{flag} takes a JSON object in braces, not {text}.")
    return value


def escaped_flag(text: str) -> str:
    r"""Read `\n`, `\t` and `\\` in a flag's value, since a line end is hard to type."""
    return re.sub(r"\\([nt\\])", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], "\\"), text)


def whole_prompt(prompt: str, prefix_file: str | None) -> str:
    """Join the prefix file and the prompt, with nothing between them."""
    if prompt == prefix_file == STDIN:
        raise InvalidRequest("Only one of the prompt and --prefix-file can come from stdin.")
    prefix = "" if prefix_file is None else read_text(prefix_file)
    text = prefix + (read_text(STDIN) if prompt == STDIN else prompt)
    if not text:
        raise InvalidRequest("The prompt is empty. Give it in quotes, or give - to read stdin.")
    return text
