"""Compiles a grammar once in a child process, to see that doing so here is safe.

llguidance cannot be interrupted, and no limit on size bounds its work: a schema of 2 kB can
ask for gigabytes. A child can be watched and ended.
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from kvgrove.grammar.threads import STACK_BYTES

INITIAL_FUEL = 500_000  # llguidance's measure of the work on a grammar's regexes.
_ALWAYS_CHEAP = 500  # In characters.
_MOST_SECONDS = 0.7  # Of the child's CPU time, so that a busy machine refuses no more.
_MOST_STARTS = 8  # A slow machine gets this many times what the child took to start.
_MOST_BYTES = 140_000_000

# It has half of our stack, so whatever it survives is safe here.
_CHILD = f"""
import sys, threading, time
sys.path.append(sys.argv[1])
from llguidance import LLMatcher, LLParserLimits
print(time.process_time(), flush=True)
threading.stack_size({STACK_BYTES // 2})
limits = LLParserLimits(initial_lexer_fuel={INITIAL_FUEL})
grammar = sys.stdin.buffer.read().decode()
threading.Thread(target=lambda: LLMatcher.validate_grammar(grammar, limits=limits)).start()
"""


def is_always_cheap(grammar: str) -> bool:
    """Whether a grammar is so short that it needs no trial."""
    return len(grammar) <= _ALWAYS_CHEAP


def passes_trial(grammar: str) -> bool:
    """Whether compiling ends within the limits on time and memory, be it with an error.

    An embedded Python cannot start a child. There, only the limits on size protect the process.
    """
    import llguidance

    if not sys.executable or getattr(sys, "frozen", False):
        return True
    # Without `site`, and a Windows venv's launcher, whose own child would go unwatched.
    python = getattr(sys, "_base_executable", sys.executable)
    command = [python, "-I", "-S", "-c", _CHILD, str(Path(llguidance.__file__).parents[1])]
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    except OSError:
        return True
    assert child.stdin is not None
    assert child.stdout is not None
    with child:
        try:
            start_seconds = float(child.stdout.readline())
        except ValueError:
            return True
        child.stdin.write(grammar.encode())
        child.stdin.close()
        _watch(child, start_seconds + max(_MOST_SECONDS, _MOST_STARTS * start_seconds))
        child.kill()
    return child.returncode == 0


def _watch(child: "subprocess.Popen[bytes]", most_seconds: float) -> None:
    """Wait until `child` ends or passes a limit."""
    with contextlib.suppress(psutil.Error):  # It ended between two looks.
        process = psutil.Process(child.pid)
        while child.poll() is None:
            if sum(process.cpu_times()[:2]) > most_seconds:
                return
            if process.memory_info().rss > _MOST_BYTES:
                return
            time.sleep(0.005)
