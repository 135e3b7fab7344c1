"""Wheels for other systems, built on Linux x86-64. They need micromamba, and Windows' needs wine.

KVGROVE_WHEELS names a folder that keeps the downloads and builds for the next run.
"""

import os
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.network import only_loopback

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
EXCHANGE = Path(__file__).with_name("exchange.py")


def run(*command, **keywords):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=ROOT, errors="replace", **pipes, **keywords)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(os.environ.get("KVGROVE_WHEELS") or tmp_path_factory.mktemp("wheels")).absolute()


def build(name, folder):
    run(ROOT / ".ci/cross-wheel", name, folder)
    (wheel,) = (folder / name).glob("*-cp312-abi3-*.whl")
    return wheel


@pytest.fixture(scope="module")
def on_windows(folder):
    """Runs Windows' Python, where only loopback can be reached."""
    build("windows", folder)
    run(ROOT / ".ci/wine-python", folder)

    def python(*arguments):
        with only_loopback():
            try:
                return run(folder / "wine-python", *arguments)
            finally:  # The server makes the sockets, so the next namespace needs its own.
                run("wineserver", "--wait", env=os.environ | {"WINEPREFIX": str(folder / "wine")})

    return python


@pytest.fixture
def assert_interchangeable(tiny_folder, family_folder, smollm_folder, tmp_path):
    """Checks that another Python has this one's bits, and that each hits the other's state."""
    # A copy, since wine's Python may not follow the hub's links.
    real = shutil.copytree(smollm_folder, tmp_path / "SmolLM2")
    models = [tiny_folder, family_folder("qwen3_5_text"), family_folder("gpt_oss"), real]

    def check(python):
        cases = tmp_path / "cases"
        run(sys.executable, EXCHANGE, cases, "here", "there", *models)
        python(EXCHANGE, cases, "there", "here", *models)
        for tier in cases.glob("*/here/tier"):
            shutil.rmtree(tier)
        run(sys.executable, EXCHANGE, cases, "here", "there", *models)

        assert len(list(cases.iterdir())) == 2 * len(models)
        for case in cases.iterdir():
            logits, results = (
                (case / "here" / name).read_bytes() for name in ("logits", "results")
            )
            assert (case / "there/results").read_bytes() == results
            assert (case / "there/logits").read_bytes() == logits
            replayed = 8 if case.name.startswith("1 ") else 0  # A hybrid goes back to a snapshot.
            for side in (case / "here", case / "there"):
                for source in ("state", "tier"):
                    assert (side / f"logits from {source}").read_bytes() == logits
                    computed = int((side / f"computed after {source}").read_text())
                    assert 6 <= computed <= 6 + replayed, (side, source)

    return check


def test_windows_has_linuxs_bits_and_each_hits_the_others_state(on_windows, assert_interchangeable):
    assert on_windows("-c", "import sys; print(sys.platform)").split() == ["win32"]
    assert_interchangeable(on_windows)


def test_windows_passes_the_portable_tests(on_windows):
    # The hub cannot be reached from there.
    real = "tests/backends/cpu/test_exact_golden.py::test_real_models"
    tests = "@tests/platforms/portable.txt", "--deselect", real
    assert " passed" in on_windows("-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", *tests)


def test_the_manylinux_wheel_needs_no_compiler_and_has_the_same_bits(
    folder, smollm_folder, tmp_path, assert_interchangeable
):
    wheel, scripts = build("manylinux", folder), tmp_path / "venv/bin"
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    bare["PATH"] = str(scripts)
    run(folder / "linux-64/bin/python", "-m", "venv", scripts.parent, env=bare)
    run(scripts / "pip", "install", "--only-binary=:all:", "--no-compile", wheel, env=bare)
    question = "What is the capital of France?"

    reply = run(scripts / "kvgrove", "generate", "-m", smollm_folder, question, env=bare)

    assert "Paris" in reply
    assert "manylinux_2_28_x86_64" in wheel.name
    assert_interchangeable(lambda *arguments: run(scripts / "python", *arguments, env=bare))


@pytest.mark.parametrize(
    ("name", "cpu", "targets"),
    [
        ("macos-arm", 0x0100000C, ["neon_dot_int16", "neon_i8mm_int16"]),
        ("macos-intel", 0x01000007, ["avx2_vnni_int16", "avx512_int16"]),
    ],
    ids=["arm", "intel"],
)
def test_the_core_links_for_macos_with_its_optional_targets(folder, name, cpu, targets):
    with zipfile.ZipFile(build(name, folder)) as wheel:
        core = wheel.read("kvgrove/_core.abi3.so")

    assert struct.unpack_from("<2I", core) == (0xFEEDFACF, cpu)  # A 64-bit Mach-O header.
    for symbol in ["PyInit__core", *targets]:
        assert symbol.encode() in core
