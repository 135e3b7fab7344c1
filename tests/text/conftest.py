import pytest

from tests.support.tokenizer_kinds import KINDS, tokenizer_of


@pytest.fixture(scope="session", params=["smollm", "gpt2", *KINDS])
def tokenizer(request):
    """Each kind of tokenizer in turn."""
    if request.param in KINDS:
        return tokenizer_of(request.param)
    return request.getfixturevalue(f"{request.param}_tokenizer")
