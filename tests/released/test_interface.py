"""What a release made public still works. It wrote the files here, and they never change."""

import importlib
import json
import pickle
from pathlib import Path

import pytest

import kvgrove
from tests.support import interface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface1.json").read_text(encoding="utf-8"))


def test_every_name_flag_route_and_field_is_still_there():
    missing = set(RELEASED["names"]) - set(interface.names())
    if not hasattr(Exception, "add_note"):  # Python's own, from 3.11 on.
        missing = {name for name in missing if not name.endswith(".add_note")}
    assert missing == set()


@pytest.mark.parametrize("name", RELEASED["callables"])
def test_every_call_still_binds_with_the_same_defaults(name):
    before, now = RELEASED["callables"][name], interface.callables()[name]
    by_position = [each for each in before if not each.startswith("*")]

    assert now[: len(by_position)] == by_position
    assert set(before) <= set(now)
    assert all("=" in each or each.startswith("**") for each in set(now) - set(before))


@pytest.mark.parametrize("path", ["kvgrove.cli:main", "kvgrove.errors:Error"])
def test_public_paths_have_not_moved(path):
    module, name = path.split(":")

    assert callable(getattr(importlib.import_module(module), name))


@pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")
def test_pickled_results_open_whole(new_engine):
    stored = pickle.loads((HERE / "results1.pickle").read_bytes())
    engine = new_engine(precision="portable")

    reply = engine.generate("AB", max_tokens=4, top_logprobs=2, prompt_logprobs=True)

    assert stored["reply"] == reply
    assert stored["reply"].message == {"role": "assistant", "content": reply.text}
    assert stored["scores"] == engine.score("AB", ["C", "D"])
    assert stored["stats"].computed_tokens == engine.stats().computed_tokens
    assert str(stored["explanation"])
    with pytest.raises(kvgrove.Error, match="pickled has no context"):
        stored["reply"].context  # noqa: B018


def test_every_error_can_be_pickled():
    for kind in kvgrove.Error.__subclasses__():
        if kind.__module__ == "kvgrove.errors":
            copy = pickle.loads(pickle.dumps(kind("the cause")))
            assert (type(copy), str(copy)) == (kind, "the cause")
