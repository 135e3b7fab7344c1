"""The page at `/`, and the routes that feed it. They are private to it, and may change."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

import regex
from fastapi import APIRouter
from starlette.responses import Response

from kvgrove import frontend
from kvgrove.calls.explain import show_part
from kvgrove.frontend import Branch
from kvgrove.server.prompts import Prompted
from kvgrove.server.routes.cache import ADVICE, explanation_fields
from kvgrove.server.service import Call, CurrentCall
from kvgrove.server.wire import Json, json_response
from kvgrove.text.tokenizer import Tokenizer

router = APIRouter(include_in_schema=False)

_MOST_BRANCHES = 200
_TOKENS_AT_EACH_END = 150
HEADERS = {
    # The script writes prompts as text only. If it ever slipped, no markup could run or load.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@router.get("/")
async def index() -> Response:
    return _static("index.html", "text/html")


@router.get("/page/script.js")
async def script() -> Response:
    return _static("script.js", "text/javascript")


@router.get("/page/style.css")
async def style() -> Response:
    return _static("style.css", "text/css")


@router.get("/page/state")
async def state(call: CurrentCall) -> Response:
    service, tenant = call.service, call.tenant
    known = {
        "model": service.name,
        "has_chat_template": bool(service.tokenizer.chat_templates),
        "prompt_tokens": tenant.prompt_tokens,
        "cached_tokens": tenant.cached_tokens,
        "queued": service.queued if call.access.totals else tenant.queued,
    }
    return json_response(known | await call.run(lambda: _cache_state(call)), headers=HEADERS)


@router.post("/page/match")
async def match(request: Prompted, call: CurrentCall) -> Response:
    def split_at_the_match() -> Json:
        explanation, found = frontend.explain_with(request.contexts(call)[0], ADVICE)
        tokenizer, tokens = call.service.tokenizer, found.tokens
        new_text = _excerpt(tokenizer, tokens, found.cached, len(tokens))
        cached_text, moved = _whole_characters(
            _excerpt(tokenizer, tokens, 0, found.cached), [new_text]
        )
        return explanation_fields(explanation) | {
            "stored_tokens": found.stored,
            "refused_for": found.refused_for,
            "cached_text": cached_text,
            "new_text": moved + new_text,
        }

    return json_response(await call.run(split_at_the_match), headers=HEADERS)


def _cache_state(call: Call) -> Json:
    stats = call.engine.stats()
    roots = frontend.branches(call.engine, call.tenant.scope, limit=_MOST_BRANCHES)
    totals, tier_hits = call.access.totals, frontend.tier_hits(call.engine)
    return {
        "memory_used": stats.memory_used if totals else _bytes_of(roots),
        "memory_limit": stats.memory_limit,
        "tier_hits": tier_hits if totals else dict.fromkeys(tier_hits, 0),
        "most_branches": _MOST_BRANCHES,
        "branches": [_branch(call.service.tokenizer, root, array("I")) for root in roots],
    }


def _bytes_of(branches: Sequence[Branch]) -> int:
    return sum(branch.bytes + _bytes_of(branch.children) for branch in branches)


def _branch(tokenizer: Tokenizer, branch: Branch, before: "array[int]") -> Json:
    if 0 < branch.reused < len(branch.tokens):
        branch = _split(branch, branch.reused)
    path, start = before + array("I", branch.tokens), len(before)
    children = [_branch(tokenizer, child, path) for child in branch.children]
    text = _excerpt(tokenizer, path, start, len(path))
    text, moved = _whole_characters(text, [child["text"] for child in children])
    for child in children:
        child["text"] = moved + child["text"]
    return {
        # It names where the branch begins, so it lasts while the branch grows, splits and shrinks.
        "id": hashlib.blake2b(path[: start + 1], digest_size=8).hexdigest(),
        "text": text,
        "tokens": len(branch.tokens),
        "bytes": branch.bytes,
        "hits": branch.hits,
        "pinned": bool(branch.pinned),
        "in_use": bool(branch.in_use),
        "omitted": branch.omitted,
        "children": children,
    }


def _split(branch: Branch, count: int) -> Branch:
    """The branch's first `count` tokens, with the rest as a child that has had no hit."""
    size = branch.bytes * count // len(branch.tokens)
    rest = replace(
        branch, tokens=branch.tokens[count:], hits=0, reused=0, bytes=branch.bytes - size
    )
    return replace(branch, tokens=branch.tokens[:count], bytes=size, children=[rest], omitted=0)


def _whole_characters(text: str, followers: Sequence[str]) -> tuple[str, str]:
    """Cut off the end of `text` if a follower completes it, as the second half of a flag does."""
    last = "".join(regex.findall(r"\X", text)[-1:])
    if last.strip() and any(regex.match(r"\X", last + each[:1])[0] != last for each in followers):
        return text.removesuffix(last), last
    return text, ""


def _excerpt(tokenizer: Tokenizer, tokens: Sequence[int], start: int, stop: int) -> str:
    end = _TOKENS_AT_EACH_END
    if stop - start <= 3 * end:
        return show_part(tokenizer, tokens, start, stop)
    head, tail = (show_part(tokenizer, tokens, at, at + end) for at in (start, stop - end))
    return f"{head} … {stop - start - 2 * end:,} more tokens … {tail}"


def _static(name: str, media_type: str) -> Response:
    content = (files("kvgrove.server") / "static" / name).read_bytes()
    return Response(content, headers=HEADERS, media_type=media_type)
