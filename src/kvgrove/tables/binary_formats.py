"""Recognise workbooks and Parquet files, and check for the libraries that they need."""

from importlib.util import find_spec
from pathlib import Path
from typing import IO

from kvgrove.errors import InvalidRequest
from kvgrove.extras import install_hint

_PACKAGES = {".xlsx": ("openpyxl", "defusedxml"), ".parquet": ("pyarrow",)}

SUFFIXES = tuple(_PACKAGES)


def binary_format(file: IO[bytes], name: str) -> str | None:
    """Return the suffix of the format that a file's first bytes or name show, or None for text."""
    start = file.read(5)
    file.seek(0)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InvalidRequest(
            f"{name} is an old .xls workbook, or one with a password. Save it as .xlsx or CSV."
        )
    suffix = Path(name).suffix.lower()
    if start.startswith(b"PK\x03\x04"):
        suffix = ".xlsx"
    elif start.startswith(b"PAR1") and not start[4:].decode("latin-1").isprintable():
        suffix = ".parquet"
    elif suffix not in _PACKAGES:
        return None
    require_packages(suffix)
    return suffix


def require_packages(suffix: str) -> None:
    if not all(map(find_spec, _PACKAGES[suffix])):
        hint = install_hint("tables", " ".join(_PACKAGES[suffix]))
        raise InvalidRequest(f"{suffix} files need the 'tables' extra. {hint}")
