"""How soon a second process answers from a shared store, and the inputs of the sizing model.

Give it the URL of a Valkey or Redis server, or let it start the one on PATH on loopback.
"""

import argparse
import secrets
from contextlib import ExitStack, closing
from itertools import islice
from statistics import median

from benchmarks.common.measuring import show, spread, text_for, timed
from benchmarks.common.options import parser_with_model, positive
from benchmarks.saved_state import Rows, in_new_process, load
from kvgrove.tiers.valkey.address import SecretUrl, read_address


def first_logits(
    options: argparse.Namespace, tokens: list[int], scope: str, url: str | None
) -> tuple[float, bytes, int, int]:
    """Seconds to the first logits; those; tokens computed; bytes of state a token."""
    with load(options, cache_url=url) as engine:
        engine.logits(engine.context(tokens[:1], scope=f"{scope} warm-up", prefill=False))
        before = engine.stats().computed_tokens
        seconds, logits = timed(engine.logits, engine.context(tokens, scope=scope, prefill=False))
        stats = engine.stats()
        if stats.tier_failures:
            raise SystemExit("The store failed during the run.")
        token_bytes = engine._instance.layout.bytes_per_token
        return seconds, logits.tobytes(), stats.computed_tokens - before, token_bytes


def server_totals(url: str) -> dict[str, int]:
    from kvgrove.tiers.valkey.connection import Connection

    with closing(Connection(read_address(url))) as connection:
        (text,) = connection.send([("INFO",)])
    fields = (line.partition(":") for line in text.decode().splitlines())
    return {name: int(value) for name, _, value in fields if value.isdecimal()}


def measure(options: argparse.Namespace, url: str) -> Rows:
    tokens = list(islice(text_for(options.model), options.tokens))
    count, scope = len(tokens), secrets.token_hex(8)  # No earlier run can have stored this scope.
    prefill, logits, _, token_bytes = in_new_process(first_logits, options, tokens, scope, None)
    empty = server_totals(url)
    writing = in_new_process(first_logits, options, tokens, scope, url)[0]
    filled, hits = server_totals(url), []
    for _ in range(options.rounds):
        seconds, again, computed, _ = in_new_process(first_logits, options, tokens, scope, url)
        if again != logits or computed > 1:
            raise SystemExit(f"The hit gave other bits, or computed {computed} tokens.")
        hits.append(seconds)
    sent = server_totals(url)["total_net_output_bytes"] - filled["total_net_output_bytes"]
    sent_each = sent / options.rounds / count
    stored_each = (filled["used_memory"] - empty["used_memory"]) / count
    hit = median(hits)
    return [
        [f"prefill of {count:,} tokens", f"{prefill:.2f} s", f"{count / prefill:,.0f} tokens/s"],
        ["prefill that writes to the store", f"{writing:.2f} s", f"{writing / prefill - 1:+.1%}"],
        ["hit in another process", f"{spread(hits)} s", f"{prefill / hit:.1f} times sooner"],
        ["fetch rate", f"{count / hit:,.0f} tokens/s", f"{sent_each * count / hit / 1e6:.0f} MB/s"],
        ["keys and values", f"{token_bytes:,} bytes a token", ""],
        ["sent", f"{sent_each:,.0f} bytes a token", f"{sent_each / token_bytes:.3f} times"],
        ["stored", f"{stored_each:,.0f} bytes a token", f"{stored_each / token_bytes:.3f} times"],
        [
            "link that equals prefill",
            f"{sent_each * count * 8e-6 / prefill:.0f} Mbit/s",
            "calculated",
        ],
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--tokens", type=positive, help="default: 4000")
    parser.add_argument("--rounds", type=positive, default=5, help="new processes that hit")
    parser.add_argument("--cache-url", type=SecretUrl, help="a server that nobody else is using")
    options = parser.parse_args(arguments)
    options.tokens = options.tokens or (200 if options.quick else 4000)
    with ExitStack() as stack:
        if (url := options.cache_url) is None:
            from tests.support.valkey_server import PROGRAM, ValkeyServer

            if PROGRAM is None:
                raise SystemExit("Install valkey-server or redis-server, or give --cache-url.")
            url = stack.enter_context(ValkeyServer()).url
        show(options, [["", "measured", "comparison"], *measure(options, url)])


if __name__ == "__main__":
    main()
