import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

import kvgrove
from kvgrove.system import try_lock
from tests.support.checks import wait_until
from tests.support.commands import assert_refused, start

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

FORM = "Review: {review}\nStars: {stars:1..5}\nWhy: {why:text(3)}\n"


def write_rows(count):
    rows = "".join(f'{n},"é ""{n}""\nmore, and more"\n' for n in range(count))
    Path("rows.csv").write_text("id,review\n" + rows, "utf-8")


@pytest.fixture
def fill(run):
    Path("form.txt").write_text(FORM)
    write_rows(4)
    return lambda *flags: run("fill", "form.txt", "rows.csv", "--no-cache-dir", "-o", *flags)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(fill, name):
    assert fill(name, "--resume").status == 0  # With no file yet, it starts one.
    whole = Path(name).read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    anywhere = random.Random(0).sample(range(len(whole)), 6)

    for cut in {0, 3, whole.index("é".encode()) + 1, len(whole) - 1, *line_ends, *anywhere}:
        Path(name).write_bytes(whole[:cut])
        assert fill(name, "--resume").status == 0
        assert Path(name).read_bytes() == whole


def test_finished_rows_are_not_computed_again(fill):
    fill("out.csv")
    Path("out.csv").write_bytes(Path("out.csv").read_bytes()[:-5] + bytes(100))

    assert "1 row in" in fill("out.csv", "--resume").err
    assert "0 rows after 4 done earlier" in fill("out.csv", "--resume").err


@pytest.mark.parametrize(
    ("stop", "status"), [("KILL", -9), pytest.param("INT", 130, marks=pytest.mark.posix)]
)
def test_a_run_stopped_midway_and_resumed_equals_an_unbroken_one(fill, tiny_flags, stop, status):
    write_rows(300)
    out = Path("out.csv")
    with start(["fill", "form.txt", "rows.csv", "-o", out, *tiny_flags]) as process:
        wait_until(lambda: process.poll() or (out.exists() and out.stat().st_size > 500))
        process.kill() if stop == "KILL" else process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    partial = out.read_bytes()

    assert process.returncode == (1 if sys.platform == "win32" else status)
    assert (fill(out, "--resume").status, fill("whole.csv").status) == (0, 0)
    assert len(partial) < len(out.read_bytes())
    assert out.read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("part", ["model", "template", "input"])
def test_a_changed_model_template_or_input_is_refused(fill, tiny_model, part):
    fill("out.csv")
    torn = Path("out.csv").read_bytes()[:-5]
    Path("out.csv").write_bytes(torn)
    flags = ["-m", tiny_model(seed=1)] if part == "model" else []
    if part == "template":
        Path("form.txt").write_text("The " + FORM)
    if part == "input":
        write_rows(5)

    assert_refused(fill("out.csv", "--resume", *flags), f"the {part} changed")
    assert Path("out.csv").read_bytes() == torn


@pytest.mark.parametrize(
    ("old", "new", "part"), [(b"stars", b"score", "its header"), (b"\n2,", b"\n9,", "its row 3")]
)
def test_an_edited_output_is_refused(fill, old, new, part):
    fill("out.csv")
    edited = Path("out.csv").read_bytes().replace(old, new)
    Path("out.csv").write_bytes(edited)

    assert_refused(fill("out.csv", "--resume"), part)
    assert Path("out.csv").read_bytes() == edited


def test_a_nan_that_release_0_1_wrote_out_is_no_edit(fill):
    Path("rows.csv").write_text('{"n": NaN, "review": "a"}\n{"n": 1, "review": "b"}\n')
    fill("out.csv")
    begun = Path("out.csv").read_bytes().replace(b"\n,a,", b"\nNaN,a,")
    Path("out.csv").write_bytes(begun[:-5])

    assert fill("out.csv", "--resume").status == 0
    assert b"NaN" in begun == Path("out.csv").read_bytes()


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_two_runs_never_write_one_file(fill, flag):
    fill("out.csv")
    with open("out.csv", "rb") as file:
        assert try_lock(file)
        assert_refused(fill("out.csv", flag), "Another run")
        assert file.read()


@pytest.mark.parametrize("auto_has_changed", [False, True])
def test_a_file_begun_by_release_0_1_is_finished_in_its_arithmetic(
    run, tiny_model, monkeypatch, auto_has_changed
):
    """Never write `resume1/` again. It was made from the default tiny model, on a CPU with AVX2."""
    shutil.copytree(Path(__file__).parent / "resume1", ".", dirs_exist_ok=True)
    whole, load = Path("out.csv").read_bytes(), kvgrove.load
    Path("out.csv").write_bytes(whole[:400])

    def load_with_other_auto(model, **keywords):  # Other weights stand in for other kernels.
        return load(model if "precision" in keywords else tiny_model(seed=1), **keywords)

    if auto_has_changed:
        monkeypatch.setattr(kvgrove, "load", load_with_other_auto)
    result = run("fill", "form.txt", "rows.csv", "-o", "out.csv", "--resume")

    assert result.status == 0
    assert "after 5 done earlier" in result.err
    assert Path("out.csv").read_bytes() == whole
    assert "--precision portable" in result.err or not auto_has_changed
