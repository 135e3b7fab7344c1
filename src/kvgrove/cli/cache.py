"""`kvgrove cache`: list, inspect, verify and prune saved state. No model is loaded."""

import dataclasses
import errno
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kvgrove import system
from kvgrove.checkpoint import open_checkpoint, weight_cache
from kvgrove.checks import byte_size
from kvgrove.cli.options import JsonFlag
from kvgrove.cli.status import print_table
from kvgrove.errors import InvalidRequest, StateError
from kvgrove.labels.cells import counted
from kvgrove.state_file.file import open_state, read_notes
from kvgrove.text.gguf import read_tokenizer
from kvgrove.tiers.disk import upkeep
from kvgrove.tiers.disk.folder import BlockFolder

app = typer.Typer(help="Look after the disk tier and state files.", no_args_is_help=True)

_DAMAGE_FOUND = 1
_SECONDS_PER_DAY = 86_400

CacheDir = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Default: the user's cache folder.")
]
Folder = Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="Same as --cache-dir.")]
Target = Annotated[
    Path | None, typer.Argument(metavar="[PATH]", help="A state file or a cache folder.")
]


@app.command("ls")
def list_models(
    folder: Folder = None, cache_dir: CacheDir = None, as_json: JsonFlag = False
) -> None:
    """Show how much each model has stored."""
    path = _choose_folder(folder, cache_dir)
    _show_folder(path, "models", upkeep.list_models(path), as_json)


@app.command()
def inspect(
    target: Target = None,
    cache_dir: CacheDir = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="Most prefixes to list.")] = 20,
    text: Annotated[
        bool, typer.Option("--text", help="Print a file's messages, or with -m its text.")
    ] = False,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="NAME", help="The model, for --text.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe a state file, or list a folder's most recently used prefixes."""
    path = _choose(target, cache_dir)
    if text or model:
        if not text or not path.is_file() or as_json:
            raise InvalidRequest("--text takes a state file, and no --json. -m goes with --text.")
        typer.echo(_messages_of(path) if model is None else _text_of(path, model))
    elif not path.is_file():
        _show_folder(path, "prefixes", upkeep.list_prefixes(path, limit), as_json)
    elif as_json:
        typer.echo(json.dumps(_describe_file(path)))
    else:
        _show_file(_describe_file(path))


@app.command()
def verify(
    target: Target = None,
    cache_dir: CacheDir = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Remove a folder's damaged blocks.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check every checksum in a state file or a folder. Exits with 1 if damage remains."""
    path = _choose(target, cache_dir)
    if not path.is_file():
        checked, damaged = _verify_folder(path, repair)
        lines = [f"{'removed' if repair else 'damaged'}: {name}" for name in damaged]
        lines.append(f"{path}: {counted(checked, 'block')} checked, {len(damaged):,} damaged.")
        if damaged and not repair:
            lines.append("A damaged block is never used. --repair removes them now.")
    elif repair:
        raise InvalidRequest("--repair is for cache folders. Save a damaged state file again.")
    else:
        problem = _problem_in_file(path)
        checked, damaged = 1, [str(path)] if problem else []
        lines = [problem or f"{path}: sound."]
    result = {"path": str(path), "checked": checked, "damaged": damaged}
    typer.echo(json.dumps(result) if as_json else "\n".join(lines))
    if damaged and not repair:
        raise typer.Exit(_DAMAGE_FOUND)


@app.command()
def prune(
    folder: Folder = None,
    cache_dir: CacheDir = None,
    disk: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most state to keep, and the most weights."),
    ] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", help="Remove what was not used for this long.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove all state and weights.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove old state and packed weights. With no flag, remove what killed processes left."""
    path = _choose_folder(folder, cache_dir)
    limit = None if disk is None else _parse_disk(disk)
    if older_than is not None and not older_than >= 0:
        raise InvalidRequest(f"--older-than takes a number of days from 0 up, not {older_than}.")
    seconds = None if older_than is None else older_than * _SECONDS_PER_DAY
    before = upkeep.usage(path)
    after = upkeep.prune(path, 0 if everything else limit, seconds)
    removed, freed = max(0, before.blocks - after.blocks), max(0, before.bytes - after.bytes)
    packed = sum(each.bytes for each in weight_cache.list_models(path))
    weights = weight_cache.prune(path, 0 if everything else limit, seconds)
    if as_json:
        result = {"path": str(path), "removed_blocks": removed, "freed_bytes": freed}
        typer.echo(json.dumps(result | dataclasses.asdict(after) | {"weights_bytes": weights}))
        return
    typer.echo(
        f"{path}: removed {counted(removed, 'block')}, {_size(freed)}; "
        f"kept {counted(after.blocks, 'block')}, {_size(after.bytes)}."
    )
    if packed:
        typer.echo(
            f"Packed weights: removed {_size(max(0, packed - weights))}; kept {_size(weights)}."
        )
    if (after.blocks or weights) and not everything and disk is None and older_than is None:
        typer.echo("To remove more, give --disk SIZE, --older-than DAYS or --all.", err=True)


def _choose(argument: Path | None, cache_dir: Path | None) -> Path:
    """The default folder may be missing, as nothing was stored yet. One that is named may not."""
    if argument and cache_dir:
        raise InvalidRequest("Give a path or --cache-dir, not both.")
    named = argument or cache_dir
    if named is None:
        if (default := system.cache_folder()) is None:
            raise InvalidRequest("There is no home folder. Set HOME, or name the cache folder.")
        return default
    named = Path(os.path.expanduser(named))
    named.stat()
    return named


def _choose_folder(argument: Path | None, cache_dir: Path | None) -> Path:
    path = _choose(argument, cache_dir)
    if path.is_file():
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path))
    return path


def _parse_disk(text: str) -> int:
    return 0 if text == "0" else byte_size("--disk", text)


def _verify_folder(path: Path, repair: bool) -> tuple[int, list[str]]:
    verdicts = dict(upkeep.check_blocks(path))
    damaged = [key for key, sound in verdicts.items() if not sound]
    if repair:
        upkeep.repair(path, damaged)
    bad_weights = [file for file, sound in weight_cache.check_files(path) if not sound]
    for file in bad_weights if repair else ():
        file.unlink(missing_ok=True)
    return len(verdicts), [*map(BlockFolder(path).file_of, damaged), *map(str, bad_weights)]


def _problem_in_file(path: Path) -> str | None:
    try:
        with open_state(path) as file:
            file.verify()
    except StateError as error:
        return str(error)
    return None


def _describe_file(path: Path) -> dict[str, Any]:
    with open_state(path) as file:
        file.verify()
        return {
            "path": str(path),
            "bytes": file.size,
            "version": file.version,
            "tokens": file.token_count,
            "scope": file.scope,
            "fingerprint": file.fingerprint.digest,
            "arithmetic": file.fingerprint.arithmetic,
            "model": dict(file.fingerprint.model),
            "tensors": {name: dataclasses.asdict(spec) for name, spec in file.state_specs.items()},
        }


def _messages_of(path: Path) -> str:
    notes = read_notes(path)
    try:
        messages = json.loads(notes["messages"])
        return "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InvalidRequest(f"{path} holds tokens, and no chat. Name its model with -m.") from None


def _text_of(path: Path, model: str) -> str:
    with open_checkpoint(model) as checkpoint:
        tokenizer = read_tokenizer(checkpoint)
    with open_state(path) as file:
        tokens = file.read_tokens()
        if file.fingerprint.model.get("tokenizer") != tokenizer.digest:
            raise StateError(f"{path} was saved with another tokenizer than that of {model}.")
    return tokenizer.decode(tokens)


def _show_file(fields: dict[str, Any]) -> None:
    kinds = Counter(f"{spec['dtype']} {list(spec['shape'])}" for spec in fields["tensors"].values())
    state = ", ".join(f"{counted(n, 'tensor')} of {kind}" for kind, n in kinds.items())
    rows = [
        ("file", f"{fields['path']} ({_size(fields['bytes'])}, checksum good)"),
        ("format version", str(fields["version"])),
        ("tokens", f"{fields['tokens']:,}"),
        ("scope", "none" if fields["scope"] is None else repr(fields["scope"])),
        ("state", state or "none: it is computed from the tokens"),
        ("fingerprint", fields["fingerprint"]),
        ("  arithmetic", fields["arithmetic"]),
        *((f"  {part}", value) for part, value in fields["model"].items()),
    ]
    print_table(rows)


def _show_folder(path: Path, kind: str, holdings: Sequence[upkeep.Holding], as_json: bool) -> None:
    usage, weights = upkeep.usage(path), weight_cache.list_models(path)
    if as_json:
        lists = {kind: [dataclasses.asdict(holding) for holding in holdings]}
        lists["weights"] = [each._asdict() for each in weights]
        typer.echo(json.dumps({"path": str(path), **dataclasses.asdict(usage), **lists}))
        return
    if holdings:
        rows = [("MODEL", "FINGERPRINT", "TOKENS", "SIZE", "LAST USED")]
        rows += (
            (
                held.model,
                held.fingerprint[:12],
                f"{held.tokens:,}",
                _size(held.bytes),
                _time(held.used),
            )
            for held in holdings
        )
        print_table(rows, right={2, 3})
        typer.echo(f"{path}: {counted(usage.blocks, 'block')}, {_size(usage.bytes)}.")
    if weights:
        packed = [(each.model, _size(each.bytes), _time(each.used)) for each in weights]
        print_table([("PACKED WEIGHTS", "SIZE", "LAST USED"), *packed], right={1})
    if not holdings and not weights:
        typer.echo(f"{path}: nothing is stored.")


def _time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
