"""Natural text that does not repeat, as token ids."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from tokenizers import Tokenizer

LEAST_TOKENS = 16_000  # One round of the full workloads.


def natural_tokens(model_folder: Path, file: Path | None = None) -> Iterator[int]:
    """Tokens of `file` or of Python's help topics, starting over when they run out."""
    try:
        text = file.read_text(encoding="utf-8-sig") if file else _help_topics()
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {file} as UTF-8 text: {error}") from error
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokens = tokenizer.encode(text[:400_000], add_special_tokens=False).ids
    if len(tokens) < LEAST_TOKENS:
        raise SystemExit(f"{file} has {len(tokens):,} tokens. A round needs {LEAST_TOKENS:,}.")
    return cycle(tokens)


def _help_topics() -> str:
    from pydoc_data.topics import topics

    # Some topics contain others whole.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
