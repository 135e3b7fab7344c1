"""The responses that `/v1/responses` keeps, so that a later request can refer to them."""

import hashlib
from collections import Counter, OrderedDict
from typing import Any, NamedTuple

from kvgrove.server.wire import Json, Refusal

_RESPONSE_BYTES = 1024  # What Python needs around even an empty response.
_REFERENCE_BYTES = 16


class StoredResponse(NamedTuple):
    body: Json
    messages: list[Json]  # The conversation up to and with this response, without instructions.


class _Shared(NamedTuple):
    """A message, or a field of a response, that is kept once however many responses have it."""

    value: Any
    size: int
    digest: bytes


class ResponseStore:
    """The most recently used responses that fit a budget of bytes. Used on the event loop only.

    Each turn of a conversation repeats the earlier messages, the instructions and the tools.
    Those are kept and charged once.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._responses: OrderedDict[str, tuple[StoredResponse, list[_Shared]]] = OrderedDict()
        self._shared: dict[bytes, _Shared] = {}
        self._uses: Counter[bytes] = Counter()

    def put(self, response: StoredResponse) -> None:
        fields = {name: self._share(value) for name, value in response.body.items()}
        messages = [self._share(message) for message in response.messages]
        body = {name: shared.value for name, shared in fields.items()}
        parts = [*fields.values(), *messages]
        self._responses[body["id"]] = StoredResponse(body, [m.value for m in messages]), parts
        self._room -= _RESPONSE_BYTES + _REFERENCE_BYTES * len(parts)
        while self._room < 0:
            self.delete(next(iter(self._responses)))

    def find(self, response_id: str) -> StoredResponse | None:
        if response_id not in self._responses:
            return None
        self._responses.move_to_end(response_id)
        return self._responses[response_id][0]

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        if (response := self.find(response_id)) is None:
            code = "previous_response_not_found" if param else "not_found"
            raise not_stored(f"response '{response_id}'", param, code)
        return response

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        _, parts = self._responses.pop(response_id)
        self._room += _RESPONSE_BYTES + _REFERENCE_BYTES * len(parts)
        for part in parts:
            self._uses[part.digest] -= 1
            if not self._uses[part.digest]:
                del self._uses[part.digest], self._shared[part.digest]
                self._room += part.size

    def _share(self, value: object) -> _Shared:
        text = repr(value).encode()
        digest = hashlib.blake2b(text, digest_size=16).digest()
        if digest not in self._shared:
            self._shared[digest] = _Shared(value, len(text), digest)
            self._room -= len(text)
        self._uses[digest] += 1
        return self._shared[digest]


def not_stored(what: str, param: str | None, code: str = "not_found") -> Refusal:
    message = (
        f"There is no stored {what}. The server keeps the most recent responses until it stops. "
        "Send the whole conversation as 'input' instead."
    )
    return Refusal(404, message, param=param, code=code)
