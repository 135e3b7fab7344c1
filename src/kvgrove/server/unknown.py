"""Fields that a request has and its route does not know.

Clients of OpenAI's and Anthropic's APIs add fields with each release, so those routes ignore an
unknown field, unless its name shows that it was meant to change the answer.
"""

import difflib
import functools
import logging
from collections.abc import Iterator

from pydantic import BaseModel

from kvgrove.server.wire import Refusal, unsupported

_MOST_NAMES = 100  # In one request. Each is compared with all known names, on the event loop.
_LONGEST_NAME = 64

# Labels, hints for caching and billing, and copies that clients send back. Not worth a log line.
_HARMLESS = """
    annotations cache_control caller citations defer_loading display eager_input_streaming
    encrypted_content generate_summary id include_obfuscation index logprobs max_tool_calls
    metadata output_schema parsed parsed_arguments parsed_output phase prediction
    prompt_cache_breakpoint prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier signature status store stream_options summary user verbosity
""".split()  # noqa: SIM905
# What other servers, or our other routes, take as settings of a whole request.
_SETTINGS = """
    add_generation_prompt add_special_tokens allowed_token_ids audio bad_words best_of
    chat_template container continue_final_message conversation documents ebnf echo enable_thinking
    format frequency_penalty function_call functions grammar ignore_eos images
    include_stop_str_in_output input instructions json_schema length_penalty logit_bias
    logits_processors logprobs lora lora_path max_completion_tokens max_new_tokens
    max_output_tokens max_thinking_tokens max_tokens mcp_servers messages min_p min_tokens n
    n_predict no_repeat_ngram_size num_predict options output_format presence_penalty
    previous_response_id prompt prompt_logprobs reasoning reasoning_effort regex repeat_penalty
    repetition_penalty response_format samplers seed skip_special_tokens stop stop_sequences
    stop_token_ids stop_tokens structural_tag structured_outputs suffix system temp tfs_z think
    thinking thinking_budget thinking_token_budget tool_choice tools top_a top_k top_logprobs
    truncate_prompt_tokens typical_p use_beam_search web_search_options
""".split()  # noqa: SIM905
_SETTING_PREFIXES = ("guided_", "mirostat", "dry_", "xtc_", "dynatemp_")
# What they take inside a message or a tool, for the model to read.
_CONTENT = """
    audio content file function_call image image_url images input_audio input_schema parameters
    partial prefix refusal text thinking tool_calls tools video videos
""".split()  # noqa: SIM905


def check_unknown_fields(request: BaseModel, *, strict: bool) -> None:
    """Remove the unknown fields from `request`, or refuse it. `strict` refuses them all."""
    checked: set[tuple[type[BaseModel], str]] = set()
    for place, holder in _objects(request, ""):
        unknown = holder.model_extra or {}
        for name, value in unknown.items():
            if strict:
                raise _no_such_field(place + name)
            is_empty = place and name in _CONTENT and not value
            if not is_empty and (type(holder), name) not in checked:
                checked.add((type(holder), name))
                _check_harmless(type(holder), place, name)
            if len(checked) > _MOST_NAMES:
                raise Refusal(400, f"The request has over {_MOST_NAMES} unknown fields.")
        unknown.clear()


def log_ignored(kind: str, name: str) -> None:
    """Name a field or a tool in the log, the first time that it is ignored."""
    _log_once(f"Ignoring the {kind} {name[:_LONGEST_NAME]!r}, now and in later requests.")


@functools.lru_cache(maxsize=1024)
def _log_once(line: str) -> None:
    logging.getLogger(__name__).warning(line)


def _objects(value: object, place: str) -> Iterator[tuple[str, BaseModel]]:
    """Each JSON object that has a class of ours, with the start of its fields' paths."""
    if isinstance(value, BaseModel):
        yield (place := place and f"{place}."), value
        for name, child in vars(value).items():
            if child and not isinstance(child, str):
                yield from _objects(child, place + name)
    elif isinstance(value, list) and isinstance(value[0], BaseModel):
        for index, child in enumerate(value):
            yield from _objects(child, f"{place}[{index}]")
    elif isinstance(value, dict) and isinstance(next(iter(value.values())), BaseModel):
        for name, child in value.items():
            yield from _objects(child, f"{place}.{name}")


def _check_harmless(kind: type[BaseModel], place: str, name: str) -> None:
    if name in _CONTENT if place else (name in _SETTINGS or name.startswith(_SETTING_PREFIXES)):
        raise _no_such_field(place + name)
    if name in _HARMLESS:
        return
    known = [field.alias or own for own, field in kind.model_fields.items() if own not in _HARMLESS]
    if meant := near_miss(name[:_LONGEST_NAME].lower(), known):
        raise unsupported(place + name, f"there is no such parameter. Did you mean '{meant}'?")
    log_ignored("unknown field", name)


def near_miss(name: str, known: list[str]) -> str | None:
    """The known name that `name` misspells, if there is one."""
    swapped = [own for own in known if sorted(own) == sorted(name)]
    return next(iter(swapped or difflib.get_close_matches(name, known, 1, 0.8)), None)


def _no_such_field(param: str) -> Refusal:
    return unsupported(param, "this route has no such parameter. Leave it out.")
