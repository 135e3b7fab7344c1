"""Replies as Qwen3.5 writes them, and how much of a loop's turns was reused."""

from itertools import pairwise


def says(text):
    return f"I know enough.\n</think>\n\n{text}"


def calls(name, **arguments):
    given = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    call = f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"
    return f"I must look.\n</think>\n\n{call}"


def reused_shares(turns):
    """For each later turn, the share of the turn before (prompt and reply) that it hit."""
    replies = [job.result() for _, job in turns]
    return [
        after.cached_tokens / (before.prompt_tokens + len(before.tokens))
        for before, after in pairwise(replies)
    ]
