"""The message for an optional feature whose packages are not installed."""

_PACKAGES = {
    "server": "fastapi prometheus-client uvicorn",
    "cluster": 'fastapi prometheus-client uvicorn valkey "ray[serve]==2.61.0"',
    "torch": 'torch "transformers>=5"',
    "cuda": '"torch>=2.10" "triton>=3.6"',
    "eval": '"lm-eval>=0.4.13"',
}


def install_hint(extra: str, packages: str | None = None) -> str:
    """A sentence on how to get an extra, or just the `packages` of it that a feature needs.

    kvgrove is on no index, so pip cannot be given its name.
    """
    return (
        f"Run: pip install {packages or _PACKAGES[extra]} "
        f"(or, in kvgrove's folder: pip install '.[{extra}]')"
    )
