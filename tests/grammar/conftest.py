import pytest

from kvgrove.grammar.constraint import Grammars
from kvgrove.text.load import read_tokenizer_folder
from tests.support.chats import ADDED, SPECIAL, write_chat_model
from tests.support.tiny import VOCAB_SIZE


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """A tiny tokenizer with the tags of every format of calls."""
    folder = write_chat_model(tmp_path_factory.mktemp("tags"), "".join(SPECIAL + ADDED))
    return read_tokenizer_folder(folder)


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, VOCAB_SIZE + len(SPECIAL + ADDED), [2])


@pytest.fixture
def accepts(tokenizer):
    def check(constraint, text):
        for token in tokenizer.encode(text, False):
            if constraint.finished or not constraint._matcher.try_consume_tokens([token]):
                return False
        return constraint.satisfied

    return check
