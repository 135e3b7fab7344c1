"""`kvgrove fill --replicas` on a real Ray. A start of Ray is slow, so each test shows much."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import network, replica_faults
from tests.support.checks import wait_until
from tests.support.commands import Result, Terminal, assert_refused, run_here, start
from tests.support.valkey_server import ValkeyServer, free_port

pytestmark = [
    pytest.mark.ray,
    pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning"),
]

FORM = (
    "Say what people made of it. " * 8
    + "\nReview: {review}\nMood: {mood:good|bad}\nStars: {stars:1..5}\n"
    + "Code: {code:/[a-z]{3}/}\nWhy: {why:text(3)}\n"
)
TWO = ["--replicas", "2"]
KVGROVE = [sys.executable, "-m", "kvgrove"]


@pytest.fixture
def fill(tiny_folder, tmp_path, monkeypatch):
    """The start of a command line. Afterwards, no process that the test started may be left."""
    monkeypatch.chdir(tmp_path)
    Path("form.txt").write_text(FORM)
    yield ["fill", "form.txt", "-m", str(tiny_folder), "--threads", "1", "--no-cache-dir"]
    assert not processes_left()


def processes_left():
    import psutil

    return [
        process.info["cmdline"]
        for process in psutil.process_iter(["cmdline", "status"])
        if process.pid != os.getpid() and shares_our_network(process.pid)
        if process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def shares_our_network(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/thread-self/ns/net")
    except OSError:
        return False


def write_rows(count, special=None):
    texts = {n: f'é ""{n}""\nmore' for n in range(count)} | (special or {})
    rows = "".join(f'{n},"{text}"\n' for n, text in texts.items())
    Path("rows.csv").write_text("id,review\n" + rows, "utf-8")


def run_apart(command, stdin=b"", **keywords):
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=600, **keywords)
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


def reuse(result):
    found = re.search(r"; ([\d,]+) of ([\d,]+) prompt tokens reused", result.err)
    return [int(number.replace(",", "")) for number in found.groups()]


def test_with_a_worker_killed_the_output_is_that_of_one_process(fill, tmp_path):
    """From stdin to stdout, with bad rows and a store. No other address is contacted."""
    texts = [f"é {n}" for n in range(150)]
    texts[70], texts[100], texts[149] = replica_faults.KILLS_ONCE, "A" * 600, "\ud83d"
    rows = "".join(json.dumps({"id": n, "review": text}) + "\n" for n, text in enumerate(texts))
    rows = rows.encode()
    command = [*fill, "-", "--json", "--keep-going", "--context-size", "512"]
    one = run_apart([*KVGROVE, *command], rows)

    with ValkeyServer(password="open sesame") as store:
        two = run_apart(
            [*network.watched("log"), *KVGROVE, *command, *TWO, "--cache-url", store.url],
            rows,
            env=replica_faults.environment(tmp_path),
        )
        assert store.blocks()

    assert len(list(tmp_path.glob("died-*"))) == 1, two.err
    assert len(list(tmp_path.glob("replica-*"))) >= 2
    assert (two.status, two.out) == (one.status, one.out)
    assert len(one.out.splitlines()) == 150
    network.assert_kept_to_itself("log", [store.port])
    complaints = re.compile("warning: stdin.*|warning: {.*|error: .*").findall
    assert complaints(two.err) == complaints(one.err)
    assert "2 rows failed" in two.err
    assert two.err.count("A replica died") == two.err.count("warning: {mood") == 1
    # Each shard looks up the head once more, which counts as reuse.
    assert reuse(two)[1] == pytest.approx(reuse(one)[1], rel=0.25)
    assert reuse(two)[0] > 0.9 * reuse(one)[0] > 0
    assert "sesame" not in two.err
    assert not re.search(r"\.(cc|py):\d|raylet", two.err)  # Ray's own log stays out.


def test_a_run_goes_from_one_process_to_replicas_and_after_ctrl_c_back(fill):
    write_rows(600)
    out, command = Path("out.csv"), [*fill, "rows.csv", "-o", "out.csv", "--resume"]
    assert run_here(command).status == 0
    whole = out.read_bytes()
    out.write_bytes(whole[:1000])

    with start([*command, *TWO], start_new_session=True) as process:
        wait_until(lambda: process.poll() is not None or out.stat().st_size > 1500, 300)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        errors = process.communicate()[1].decode()

    assert process.returncode == 130, errors
    assert not processes_left()
    assert "Go on with --resume" in errors
    assert "Traceback" not in errors
    assert 1500 < out.stat().st_size < len(whole)
    assert run_here(command).status == 0
    assert out.read_bytes() == whole


@pytest.mark.parametrize(
    ("form", "flags", "words"),
    [
        ("{review} {a:/(/}", [], "{a:/(/}"),
        (FORM, ["-m", "./missing"], "missing"),
        (FORM, ["--memory", "lots"], "memory"),
        (FORM, ["--cache-url", "http://127.0.0.1"], "cache_url"),
        (FORM, ["--ray-address", "nonsense"], "HOST:PORT"),
        (FORM, ["--ray-address", "127.0.0.1:{port}"], "No Ray answers"),
    ],
    ids=["template", "model", "flag", "store", "address", "no-ray"],
)
def test_bad_input_is_refused_before_ray_starts(fill, form, flags, words):
    write_rows(3)
    Path("form.txt").write_text(form)
    Path("out.csv").write_text("mine\n")
    flags = [flag.format(port=free_port()) for flag in flags]

    assert_refused(
        run_here([*fill, "rows.csv", "-o", "out.csv", "--overwrite", *TWO, *flags]), words
    )
    assert Path("out.csv").read_text() == "mine\n"


@pytest.mark.slow
def test_a_row_that_always_kills_its_worker_stops_the_run_there(fill, tmp_path):
    write_rows(40, {20: replica_faults.KILLS_ALWAYS})
    command = [*fill, "rows.csv", "-o", "out.csv"]
    result = run_apart([*KVGROVE, *command, *TWO], env=replica_faults.environment(tmp_path))

    assert_refused(result, "rows.csv, line 42", "ended its replica", "--resume --keep-going")
    assert "after 20 done earlier" in run_here([*command, "--resume"]).err
    assert Path("out.csv").read_text("utf-8") == run_here([*fill, "rows.csv"]).out


@pytest.mark.slow
def test_a_long_file_goes_through_when_few_results_may_wait(fill):
    write_rows(100)
    script = (
        "import sys, kvgrove.cli, kvgrove.cluster.fill.shards as shards;"
        "shards._WAITING_A_REPLICA = 1; sys.exit(kvgrove.cli.main())"
    )
    result = run_apart([sys.executable, "-c", script, *fill, "rows.csv", *TWO])

    assert result[:2] == (0, run_here([*fill, "rows.csv"]).out)


@pytest.mark.slow
def test_a_terminal_gets_the_same_table(fill):
    write_rows(3)
    screens = []
    for flags in ([], TWO):
        with Terminal([*fill, "rows.csv", *flags], columns=120) as terminal:
            # A warning is written over the line of progress. The last line has a time in it.
            screens.append([line.rpartition("\r")[2] for line in terminal.lines()[:-1]])

    assert screens[0] == screens[1]
    assert any(line.startswith("3 ") for line in screens[1])


@pytest.mark.slow
@pytest.mark.parametrize("end", ["closed pipe", "SIGTERM", "SIGKILL"])
def test_no_process_outlives_the_command(fill, end):
    write_rows(5000)
    with start([*fill, "rows.csv", *TWO], start_new_session=True) as process:
        assert process.stdout.read(500)
        if end == "closed pipe":
            process.stdout.close()
        elif end == "SIGTERM":
            os.killpg(process.pid, signal.SIGTERM)  # As `timeout` does.
        else:
            process.kill()
        status = process.wait(120)
        wait_until(lambda: not processes_left(), 120)
        assert b"Traceback" not in process.stderr.read()

    assert status == {"closed pipe": 141, "SIGTERM": 143, "SIGKILL": -9}[end]


@pytest.fixture
def cluster(fill, tmp_path):
    """A Ray of two CPUs in another process and folder."""
    script = (
        "import os, sys; from kvgrove.cluster.session import ray_session\n"
        "with ray_session(None, cpus=2):\n"
        "    import ray\n"
        "    address = ray.get_runtime_context().gcs_address\n"
        "    print(address, os.environ['RAY_AUTH_TOKEN'], flush=True)\n"
        "    sys.stdin.read()"
    )
    (tmp_path / "elsewhere").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd="elsewhere", **pipes) as head:
        address, token = head.stdout.readline().split()
        yield address, os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        head.communicate("")


@pytest.mark.slow
def test_a_cluster_of_the_user_with_too_little_room_does_the_work(fill, cluster, tiny_folder):
    address, settings = cluster
    write_rows(60)
    Path("model").symlink_to(tiny_folder)
    flags = ["-m", "model", "--replicas", "3", "--ray-address", address]
    command = [*network.watched("log"), *KVGROVE, *fill, "rows.csv", *flags]
    result = run_apart(command, env=settings)

    assert result[:2] == (0, run_here([*fill, "rows.csv"]).out), result.err
    assert "room for 2 of the 3 replicas" in result.err
    assert all(use.is_loopback for use in network.addresses_used("log"))


@pytest.mark.slow
def test_replicas_with_another_fingerprint_write_no_row(fill, tiny_model, tiny_folder):
    write_rows(20)
    model, out = Path("model"), Path("out.csv")
    model.symlink_to(tiny_folder)
    with start([*fill, "rows.csv", "-o", out, "-m", model, *TWO]) as process:
        wait_until(lambda: process.poll() is not None or out.exists(), 300)
        model.unlink()  # The driver has loaded it, and no replica has yet.
        model.symlink_to(tiny_model(seed=1))
        errors = process.communicate()[1].decode()

    assert_refused(Result(process.returncode, "", errors), 'precision="portable"')
    assert len(out.read_text().splitlines()) == 1


def test_calibrated_answers_are_those_of_one_process(fill):
    write_rows(30)
    questions = '{"good": "Is it good?", "stars": {"text": "Stars?", "options": "1..3"}}'
    ask = ["ask", questions, *fill[2:], "rows.csv", "--calibrate", "--gold", "stars=id"]
    alone, spread = run_here(ask), run_apart([*KVGROVE, *ask, *TWO])

    assert (spread.status, spread.out) == (0, alone.out)
    assert re.search("Accuracy.*", spread.err)[0] == re.search("Accuracy.*", alone.err)[0]
