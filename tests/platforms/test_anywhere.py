"""What a user does on any system, where Windows' ways would get in the way."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest

from kvgrove.backends.cpu.pool import Pool
from tests.support.checks import assert_same_bits, wait_until, work
from tests.support.commands import run_here
from tests.support.tiny import random_ids

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

WORD = "дерево 木"
# On Windows, Ctrl-C goes to all of a console's processes, so each child gets its own console.
OWN_CONSOLE = {"creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0)}
CTRL_C = """
import ctypes, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)

def press_ctrl_c():
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # A parent may have ignored it.
        os.kill(0, signal.CTRL_C_EVENT)
    else:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
"""


@pytest.fixture
def home(tmp_path, tiny_folder, monkeypatch):
    """The current folder, with a model in it. Both have spaces and other scripts in their names."""
    folder = tmp_path / f"my {WORD}"
    shutil.copytree(tiny_folder, folder / WORD)
    monkeypatch.chdir(folder)
    return folder


def flags(home):
    return ["-m", home / WORD, "--threads", "1", "--cache-dir", home / "the cache"]


def test_a_pipe_gets_every_script_and_a_second_process_hits_the_disk(home, new_engine):
    prompt = f"* %PATH% {WORD} " * 8
    command = [sys.executable, "-m", "kvgrove", "score", *flags(home), prompt]
    command += ["--options", f"{WORD}|oak"]
    settings = os.environ | ({} if sys.platform == "win32" else {"PYTHONUTF8": "1"})

    done = subprocess.run(command, capture_output=True, env=settings, stdin=subprocess.DEVNULL)

    assert done.returncode == 0, done.stderr
    assert WORD in done.stdout.decode()
    reply = json.loads(
        run_here(["generate", *flags(home), prompt, "--raw", "--max-tokens", 9, "--json"]).out
    )
    assert reply["cached_tokens"] >= reply["prompt_tokens"] - 16 > 0
    assert reply["tokens"] == new_engine().generate(prompt, max_tokens=9).tokens


def test_state_is_saved_over_itself_and_restored(home, new_engine):
    ids, path = random_ids(200), home / f"{WORD}.safetensors"
    first, second = new_engine(home / WORD), new_engine(home / WORD)
    first.context(ids[:50]).save(path)
    second.restore(path)
    first.context(ids[:190]).save(path)  # Windows would refuse, had the file stayed open.

    second.restore(path)

    assert b"\n" in path.read_bytes()  # Which a file in text mode would have changed.
    with work(second) as counts:
        assert_same_bits(second.logits(ids), new_engine().logits(ids))
    assert counts.computed == 10
    shutil.rmtree(home / WORD)  # Nor do the engines hold the model's files.


@pytest.mark.skipif(sys.platform != "win32", reason="Elsewhere an open file can be replaced.")
def test_a_file_that_another_program_has_open_is_kept_and_named(home, engine):
    path = home / "state"
    path.write_bytes(b"earlier")

    with open(path, "rb"), pytest.raises(PermissionError, match="has it open") as caught:
        engine.context("A tree").save(path)

    assert caught.value.filename == str(path)
    assert path.read_bytes() == b"earlier"
    assert {each.name for each in home.iterdir()} == {"state", WORD}


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_fill_resumes_to_the_same_bytes(home, suffix):
    (home / "form.txt").write_bytes(b"Review: {review}\r\nStars: {stars:1..5}\r\n")
    (home / "rows.csv").write_bytes(f'review\r\n{WORD}\r\n"a\r\nb"\r\nc\r\nd\r\n'.encode())
    fill = ["fill", *flags(home), "form.txt", "rows.csv", "-o"]

    assert run_here([*fill, f"whole{suffix}"]).status == 0
    assert run_here([*fill, WORD + suffix, "--limit", 2]).status == 0
    assert "after 2 done earlier" in run_here([*fill, WORD + suffix, "--resume"]).err
    assert (home / (WORD + suffix)).read_bytes() == (home / f"whole{suffix}").read_bytes()


def test_ctrl_c_ends_each_kind_of_wait_in_the_middle_of_a_step(tiny_folder):
    program = """
import kvgrove
engine = kvgrove.load(sys.argv[1], threads=1)
backend, heard = engine._instance.backend, threading.Semaphore(0)

def long_step(batch):
    del backend.launch
    time.sleep(0.2)
    press_ctrl_c()
    print(heard.acquire(timeout=20))
    return backend.launch(batch)

for call in (
    lambda: engine.logits("One"),
    lambda: list(engine.stream("Two")),
    lambda: list(engine.fill("{word} {n:1..3}", [{"word": "Three"}])),
):
    backend.launch = long_step
    try:
        call()
    except KeyboardInterrupt:
        heard.release()
    engine.logits("The engine still works.")
"""
    command = [sys.executable, "-c", CTRL_C + program, tiny_folder]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, **OWN_CONSOLE)

    assert (done.returncode, done.stdout.split()) == (0, [b"True"] * 3), done.stderr


def test_the_server_answers_and_ctrl_c_flushes_its_disk_tier(home, new_engine):
    program = """
from kvgrove.cli import main

def stop_when_told():
    while not os.path.exists("stop"):
        time.sleep(0.05)
    press_ctrl_c()

threading.Thread(target=stop_when_told, daemon=True).start()
sys.exit(main(["serve", "--port", "0", *sys.argv[1:]]))
"""
    prompt, log = random_ids(100), home / "log"
    request = {"prompt": prompt, "max_tokens": 5, "temperature": 0}
    with open(log, "wb") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        command = [sys.executable, "-c", CTRL_C + program, *flags(home)]
        server = subprocess.Popen(command, **streams, **OWN_CONSOLE)
    try:
        wait_until(lambda: b"http://" in log.read_bytes() or server.poll() is not None, 200)
        *_, url = (word for word in log.read_bytes().split() if word.startswith(b"http://"))
        with httpx.Client(base_url=url.decode(), trust_env=False, timeout=120) as http:
            cold, warm = (http.post("/v1/completions", json=request).json() for _ in range(2))
        (home / "stop").touch()
        assert server.wait(120) == 0, log.read_bytes()
    finally:
        server.kill()

    reply = new_engine(cache_dir=home / "the cache").generate(prompt, max_tokens=5, temperature=0)
    assert cold["choices"][0]["text"] == warm["choices"][0]["text"] == reply.text
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96
    assert reply.cached_tokens >= 96


def test_a_pool_takes_memory_as_it_is_used_and_gives_it_back():
    def megabytes():
        return psutil.Process().memory_info().rss >> 20

    before, pool = megabytes(), Pool(4096, 1 << 20, "u1", huge=True)
    pool.commit(63)
    assert megabytes() - before < 16

    pool.entries[:64] = 1
    full = megabytes()
    pool.release(range(1, 63))

    assert full - before > 48
    if sys.platform != "darwin":  # It takes the pages only when it needs them.
        assert full - megabytes() > 48
    pool.entries[1] = 1
    assert pool.entries[[0, 1, 63]].all()
