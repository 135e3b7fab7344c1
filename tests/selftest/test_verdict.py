"""When the check runs, what is remembered, and how each end of its process is told."""

import sys

import pytest

import kvgrove
from kvgrove.selftest import checking_again
from tests.support import cards
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.triton

NATIVE = {"device": "cuda", "backend": "native", "memory": "1MB"}


def says(verdict):
    return f"open(sys.argv[1] + '/verdict', 'w').write({verdict!r})"


PASSES = says('{"passed": true}')
FAILS = says('{"passed": false, "finding": "draw a wrong token"}')


@pytest.fixture
def child(monkeypatch, tmp_path):
    """`child(code)` puts `code` in the check's place. `child.runs()` counts its starts."""
    cards.use_host(monkeypatch)
    (log := tmp_path / "runs").touch()

    def use(code):
        start = f"import os, sys, time; open({str(log)!r}, 'a').write('.'); "
        monkeypatch.setattr("kvgrove.selftest.verdict._CHILD", start + code)

    use.runs = lambda: len(log.read_text())
    return use


def test_a_pass_holds_for_one_card_and_one_shape(child, new_engine, tiny_model, monkeypatch):
    def is_checked(folder=None, **keywords):
        before = child.runs()
        assert new_engine(folder, **NATIVE, **keywords).exact
        return child.runs() > before

    child(PASSES)
    assert is_checked()
    assert not is_checked()
    assert not is_checked(tiny_model(seed=1, layers=3))
    assert is_checked(tiny_model(intermediate=64))
    assert is_checked(quantize="int8")
    with checking_again():
        assert is_checked()
    monkeypatch.setattr("triton.__version__", "3.99.0")
    assert is_checked()
    monkeypatch.setattr("kvgrove.backends.cuda.card._driver_version", lambda: "999.1")
    assert is_checked()
    cards.use_host(monkeypatch, architecture=89)
    assert is_checked()


def test_a_failure_is_remembered_only_for_its_model(child, new_engine, tiny_model):
    child(FAILS)
    for _ in range(2):
        with pytest.raises(kvgrove.ModelError, match=r"draw a wrong token.*kvgrove doctor"):
            new_engine(**NATIVE)
    assert child.runs() == 1

    child(PASSES)
    assert new_engine(tiny_model(seed=1), **NATIVE).exact


@pytest.mark.parametrize(
    ("code", "named", "runs"),
    [
        ("os.abort()", "crashed.*exit status -6", 2),
        ("sys.exit('No luck')", "crashed.*No luck", 2),
        ("pass", "crashed.*exit status 0", 2),
        (says("{"), "crashed", 2),
        ("time.sleep(600)", r"hung for 2 s in their check \(starting\)", 1),
    ],
)
def test_a_check_that_gives_no_verdict(child, new_engine, monkeypatch, code, named, runs):
    child(code)
    monkeypatch.setattr("kvgrove.selftest.verdict._STAGE_SECONDS", 2 if runs == 1 else 60)

    for _ in range(2):
        with pytest.raises(kvgrove.ModelError, match=named):
            new_engine(**NATIVE)

    assert child.runs() == runs


def test_a_python_that_cannot_start(child, new_engine, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(kvgrove.ModelError, match="could not be checked"):
        new_engine(**NATIVE)


def test_a_new_check_that_crashes_withdraws_the_pass(child, new_engine):
    child(PASSES)
    new_engine(**NATIVE)
    child("sys.exit(1)")

    with checking_again(), pytest.raises(kvgrove.ModelError, match="crashed"):
        new_engine(**NATIVE)
    with pytest.raises(kvgrove.ModelError, match="crashed"):
        new_engine(**NATIVE)


def test_one_tile_warns_and_has_its_own_fingerprint(child, new_engine):
    child(PASSES)
    usual = new_engine(**NATIVE)
    child(says('{"passed": true, "finding": "give other bits in chunks", "tile": 1}'))

    with checking_again(), pytest.warns(RuntimeWarning, match="in chunks.*one tile") as caught:
        uniform = new_engine(**NATIVE)

    assert caught[0].filename.endswith("conftest.py")
    assert uniform.fingerprint != usual.fingerprint


def test_without_a_cache_folder_every_load_checks(child, new_engine, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    child(PASSES)

    assert all(new_engine(**NATIVE).exact for _ in range(2))
    assert child.runs() == 2


def test_a_damaged_model_is_an_error_before_any_check(child, new_engine, tmp_path):
    child(PASSES)
    with pytest.raises(kvgrove.ModelError, match="shape"):
        new_engine(write_tiny(tmp_path / "model", config={"intermediate_size": 32}), **NATIVE)
    assert child.runs() == 0
