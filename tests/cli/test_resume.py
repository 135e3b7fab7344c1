import json
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

import kvgrove
from kvgrove.system import try_lock
from tests.support.checks import wait_until
from tests.support.commands import assert_refused, run_here, start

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


def make_older(name, **parts):
    """Give an output the `.resume` file of format 2, which has no stamp."""
    first, *others = Path(f"{name}.resume").read_text().splitlines(keepends=True)
    content = {key: value for key, value in json.loads(first).items() if key != "stamp"}
    line = json.dumps(content | {"format": 2} | parts) + "\n"
    Path(f"{name}.resume").write_text(line + "".join(x for x in others if x[0] in '["'))


@pytest.mark.parametrize(
    ("name", "now", "stored"),
    [("out.csv", b"\n,a,", b"\nNaN,a,"), ("out.jsonl", b'"n": null', b'"n": NaN')],
)
def test_a_cell_in_the_spelling_of_an_older_format_is_no_edit(run, fill, name, now, stored):
    Path("rows.jsonl").write_text('{"n": NaN, "review": "a"}\n{"n": 1, "review": "b"}\n')
    command = ["fill", "form.txt", "rows.jsonl", "--no-cache-dir", "-o", name]
    run(*command)
    begun = Path(name).read_bytes().replace(now, stored)
    Path(name).write_bytes(begun[:-5])

    assert run(*command, "--resume").status == 0
    assert b"NaN" in begun == Path(name).read_bytes()


def test_an_output_goes_on_with_the_separator_that_it_was_begun_with(fill):
    fill("whole.csv")
    fill("out.csv", "--limit", 2)
    Path("rows.csv").write_text(
        Path("rows.csv").read_text("utf-8").replace(',"', ';"').replace("id,", "id;"), "utf-8-sig"
    )

    assert "2 done earlier" in fill("out.csv", "--resume").err
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize("form", [FORM, "{review} {why:/a?/}"])
def test_a_resumed_run_counts_the_failed_rows_and_not_the_empty_ones(fill, name, form):
    Path("form.txt").write_text(form)
    Path("rows.csv").write_text(f"id;review\n1;good\n2;{'A' * 200}\n3;\n4;bad\n")
    flags = ("--keep-going", "--context-size", 128)
    whole = fill(f"whole-{name}", *flags)
    fill(name, *flags, "--limit", 3)
    resumed = fill(name, *flags, "--resume")

    for result in (whole, resumed):
        assert_refused(result, "1 row failed")
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_under_an_older_stamp_another_hash_needs_the_model_to_be_named(
    fill, name, tiny_folder, monkeypatch
):
    write_rows(20)
    fill(f"whole-{name}", "--calibrate")
    fill(name, "--calibrate", "--limit", 2)
    make_older(name, model="other", calibration={"stars": [9, 0, 0, 0, 0]})
    load = kvgrove.load
    monkeypatch.setattr(kvgrove, "load", lambda _, **keywords: load(tiny_folder, **keywords))
    unnamed = ["fill", "form.txt", "rows.csv", "--no-cache-dir", "--threads", 1, "--calibrate"]
    unnamed += ["-o", name, "--resume"]

    assert_refused(run_here(unnamed), "earlier release", "-m")
    assert "From row 3 on" in fill(name, "--calibrate", "--resume", "--limit", 4).err
    last = run_here(unnamed)  # The file now has the model's hash.
    assert (last.status, "earlier release" in last.err) == (0, False)
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


def test_an_older_stamp_excuses_only_the_model_and_a_later_one_nothing(fill):
    fill("out.csv", "--limit", 2)
    make_older("out.csv", model="other", template="other")
    assert_refused(fill("out.csv", "--resume"), "the template changed")
    make_older("out.csv", stamp=10**6)
    assert_refused(fill("out.csv", "--resume"), "later release")


def test_an_output_of_format_2_goes_on_with_the_rows_that_its_hash_covers(fill):
    Path("rows.csv").write_text("review\ngood\nbad\nfine\n")
    fill("whole.csv")
    fill("out.csv", "--limit", 1)
    make_older("out.csv")
    Path("rows.csv").write_text('review\ngood\n""\nbad\nfine\n')

    assert fill("out.csv", "--resume", "--limit", 2).status == 0
    assert fill("out.csv", "--resume").status == 0
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_two_runs_never_write_one_file(fill, flag):
    fill("out.csv")
    with open("out.csv", "rb") as file:
        assert try_lock(file)
        assert_refused(fill("out.csv", flag), "Another run")
        assert file.read()


def test_a_file_of_format_3_goes_on_and_remembers_its_failed_row(run):
    """Never write `resume3/` again. It was made from the default tiny model."""
    shutil.copytree(Path(__file__).parent / "resume3", ".", dirs_exist_ok=True)
    begun = Path("out.csv").read_bytes()
    result = run(
        "fill",
        "{review} {why:text(2)}",
        "rows.csv",
        "-o",
        "out.csv",
        "--resume",
        "--precision",
        "portable",
    )

    assert_refused(result, "1 row in", "after 2 done earlier", "1 row failed")
    assert Path("out.csv").read_bytes().startswith(begun)


@pytest.mark.parametrize("auto_has_changed", [False, True])
def test_a_file_of_format_1_is_finished_in_its_arithmetic(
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
    assert "From row 6 on" in result.err
    fresh = run("fill", "form.txt", "rows.csv", "--precision", "portable").out.encode()
    kept, added = whole.splitlines()[:6], fresh.splitlines()[6:]
    assert Path("out.csv").read_bytes().splitlines() == kept + added
    assert "--precision portable" in result.err or not auto_has_changed
