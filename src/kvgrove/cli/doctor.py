"""`kvgrove doctor`: which kernels would run and why, whether they are right, and how fast."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import typer

import kvgrove
from kvgrove import Engine
from kvgrove.cli.options import EngineFlags, engine_flags
from kvgrove.cli.status import Pace
from kvgrove.errors import Error
from kvgrove.selftest import checking_again, ways

_PROMPT_TOKENS, _NEW_TOKENS = 256, 16


@engine_flags(disk_by_default=False)
def doctor(flags: EngineFlags) -> None:
    """Show which kernels would run and why, check them, and time them briefly."""
    from kvgrove.selftest import machine  # Its imports would slow down every other command.

    _print({"kvgrove": kvgrove.__version__, **machine.describe_machine()})
    if (device := flags.keywords.get("device", "cpu")).startswith("cuda"):
        _print(machine.describe_card(device))
    _print({"model": flags.model})
    # A tier would answer in the kernels' place, and would keep the random prompts.
    own = {k: v for k, v in flags.keywords.items() if k not in ("cache_dir", "cache_url")}
    with warnings.catch_warnings(record=True) as caught, checking_again():
        warnings.simplefilter("always", RuntimeWarning)
        try:
            engine = replace(flags, keywords={**own, "speculate": False}).load()
        finally:
            for warning in caught:
                _print({"warning": str(warning.message)})
    with engine:
        _print({"kernels": engine.kernels, "backend": _backend(engine, bool(caught))})
        _print({"fingerprint": engine.fingerprint[:16]})
        if engine.exact:
            try:
                ways.check_exact(engine)
            except ways.WrongNumbers as wrong:
                raise Error(f"The kernels {wrong}. Please report this output.") from None
            _print({"check": "passed: a cache hit, forks and decoding change no bit"})
        else:
            _print({"check": "no bits were compared, since this backend is not exact"})
        sizes = ways.Sizes(_PROMPT_TOKENS, 0, 0, _NEW_TOKENS, 1)
        _print(_speeds(engine, ways.random_text(engine, sizes)))


def _backend(engine: Engine, has_warned: bool) -> str:
    if engine.exact:
        return "native, since it supports this model and its kernels passed their check at load"
    reason = "see the warning" if has_warned else "the flags ask for what only it can do"
    return f"transformers: {reason}"


def _speeds(engine: Engine, prompt: list[int]) -> dict[str, str]:
    """Those of a second run, as the first may compile kernels."""
    for _ in range(2):
        engine.clear()
        pace = Pace()
        engine.logits(prompt)
        speeds = {"prompt": f"{pace.rate(len(prompt))} tokens/s for {len(prompt)} tokens"}
        pace = Pace()
        reply = engine.generate(prompt, max_tokens=_NEW_TOKENS, ignore_eos=True)
        speeds["decoding"] = f"{pace.rate(len(reply.tokens))} tokens/s for one reply"
    return speeds


def _print(facts: Mapping[str, str]) -> None:
    """Print at once, so that a crash leaves the lines before it."""
    for name, fact in facts.items():
        typer.echo(f"{name + ':':<14}{fact}")
