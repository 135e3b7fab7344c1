"""`kvgrove chat`: a conversation. Undoing a turn is dropping messages: the cache does the rest."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer

from kvgrove import Context, Engine
from kvgrove.cli.conversation import (
    TRANSCRIPT_STOPS,
    Messages,
    Prompter,
    SavedChat,
    read_session,
    restore_session,
    write_session,
)
from kvgrove.cli.options import EngineFlags, JsonFlag, engine_flags
from kvgrove.cli.replies import (
    has_chat_template,
    overflow_advice,
    print_reply,
    refuse_without_template,
    sampling_flags,
    template_flags,
)
from kvgrove.cli.status import note, report
from kvgrove.errors import ContextOverflow, Error, InvalidRequest

_HELP = """\
/undo        take back the last message and its reply
/regenerate  draw another reply to the last message
/exit        leave, as Ctrl-D does (on Windows, Ctrl-Z and Enter)
End a line with \\ to go on in the next. Ctrl-C stops a reply."""
_REDRAW_TEMPERATURE = 0.8


@engine_flags(disk_by_default=True)
@sampling_flags
@template_flags
def chat(
    flags: EngineFlags,
    sampling: dict[str, Any],
    template: dict[str, Any],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="System message.")] = None,
    session: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the chat here, and go on from it.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Talk to the model. Type /help for undo and regenerate."""
    earlier = read_session(session, system) if session else None
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages, today = earlier or (opening, date.today())
    # A chat keeps its date, since a new one in the prompt would miss the cache.
    flags = replace(flags, keywords={"today": today, **flags.keywords})
    with flags.load() as engine:
        if not has_chat_template(engine):
            refuse_without_template(template, None, "this model has none")
        if session and earlier:
            restore_session(session, engine)
        start = SavedChat(messages, flags.keywords["today"])
        conversation = _Chat(engine, start, sampling, template, session, as_json)
        if sys.stdin.isatty():
            conversation.greet()
        for line in _lines():
            if line.strip() in ("/exit", "/quit"):
                return
            try:
                conversation.take(line)
            except Error as error:
                if not sys.stdin.isatty():
                    raise  # The rest of a script would answer a reply that never came.
                report("error", error)


class _Chat:
    """A running chat: it answers each line, and keeps the session file up to date."""

    def __init__(
        self,
        engine: Engine,
        start: SavedChat,
        sampling: dict[str, Any],
        template: dict[str, Any],
        session: Path | None,
        as_json: bool,
    ) -> None:
        self._engine, self._session = engine, session
        self._messages, self._today = start
        self._prompter = Prompter(engine, template, sampling.get("max_tokens"))
        self._sampling, self._as_json = dict(sampling), as_json
        self._redraws = self._dropped = 0
        if not has_chat_template(engine):
            self._sampling["stop"] = [*sampling.get("stop", ()), *TRANSCRIPT_STOPS]

    def greet(self) -> None:
        note(f"{self._engine.name}. Commands: /undo, /regenerate, /help, /exit")
        if self._messages and self._messages[-1]["role"] == "assistant":
            note(f"Going on from {self._session}, which ends:")
            note(f">>> {self._messages[-2]['content']}\n{self._messages[-1]['content']}")

    def take(self, line: str) -> None:
        command = line.strip()
        if command == "/undo":
            undone = self._before_last_reply()
            self._keep(undone[:-1])
            note(f"Took back {undone[-1]['content'][:60]!r} and its reply.")
        elif command == "/regenerate":
            self._reply(self._before_last_reply(), self._another_draw())
        elif command == "/help":
            note(_HELP)
        elif re.fullmatch(r"/[a-z]+", command):
            raise InvalidRequest(f"There is no command {command}. Type /help to list them.")
        elif command:
            self._reply([*self._messages, {"role": "user", "content": line}], self._sampling)

    def _before_last_reply(self) -> Messages:
        if len(self._messages) < 2:
            raise InvalidRequest("There is no reply yet. Type a message first.")
        return self._messages[:-1]

    def _another_draw(self) -> dict[str, Any]:
        """The same keywords would give the same reply, if greedy or seeded."""
        self._redraws += 1
        sampling = dict(self._sampling)
        sampling["temperature"] = sampling.get("temperature") or _REDRAW_TEMPERATURE
        if "seed" in sampling:
            sampling["seed"] += self._redraws
        return sampling

    def _reply(self, messages: Messages, sampling: dict[str, Any]) -> None:
        with overflow_advice("Send a shorter message."):
            prompt, dropped = self._prompter.prompt(messages, open_reply=True)
            if dropped > self._dropped:
                note(f"The context is full: dropped the oldest {dropped:,} messages.")
            self._dropped = dropped
            reply = print_reply(self._engine, prompt, sampling, as_json=self._as_json)
        interrupted = reply.finish_reason == "cancelled"
        if reply.text or not interrupted:
            self._keep([*messages, {"role": "assistant", "content": ""} | reply.message])
        if interrupted and not sys.stdin.isatty():
            raise KeyboardInterrupt

    def _keep(self, messages: Messages) -> None:
        self._messages = messages
        if self._session and not messages:
            self._session.unlink(missing_ok=True)
        elif self._session:
            write_session(self._session, self._saved_context(), SavedChat(messages, self._today))

    def _saved_context(self) -> Context:
        """The start of the next prompt. A turn that fills the context will be no part of that."""
        with contextlib.suppress(ContextOverflow):
            if self._messages[-1]["role"] == "assistant":  # Some templates need a user's message.
                context, _ = self._prompter.prompt(self._messages, open_reply=False)
                return context[: self._engine.context_size]
        return self._engine.context([], prefill=False)


def _lines() -> Iterator[str]:
    """Yield each message or command. A backslash at the end of a line joins it to the next."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() editing and history.
    pending: list[str] = []
    while (line := _read_line("... " if pending else "\n>>> ")) is not None:
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(pending)
            pending.clear()
    if pending:
        yield "\n".join(pending)


def _read_line(prompt: str) -> str | None:
    if not sys.stdin.isatty():
        line = sys.stdin.buffer.readline()
        try:
            return line.decode("utf-8-sig").rstrip("\r\n") if line else None
        except UnicodeDecodeError:
            raise InvalidRequest("stdin is not UTF-8 text. Convert it first.") from None
    try:
        if sys.stdout.isatty():
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)  # Stdout is for the replies.
        return input()
    except EOFError:
        print(file=sys.stderr)
        return None
    except UnicodeDecodeError:
        report("error", f"That line is not {sys.stdin.encoding} text. Type it again.")
        return ""
