"""The benchmark of `ask` reads each format, and goes on from its log."""

import json
import re

import pytest

from benchmarks import ask_accuracy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")]


def test_a_run_that_goes_on_gives_the_same_table(tiny_folder, tmp_path, capsys):
    sst2, agnews, log = tmp_path / "sst2.txt", tmp_path / "agnews.csv", tmp_path / "log.json"
    sst2.write_text("".join(f"{n % 2} story {n}\n" for n in range(20)))
    items = (f"{n % 4 + 1},News {n},So\n" for n in range(20))
    agnews.write_text("Class Index,Title,Description\n" + "".join(items))
    banking = tmp_path / "banking.csv"
    banking.write_text("text,category\n" + "".join(f"So {n},kind_{n}\n" for n in range(30)))
    flags = ["-m", tiny_folder, "--sst2", sst2, "--agnews", agnews, "--log", log, "--threads", 1]

    def table():
        ask_accuracy.main([*map(str, flags), f"--banking77={banking}", "--quick", "--calibrate"])
        return capsys.readouterr().out

    whole, saved = table(), json.loads(log.read_text())
    del saved["answers"]["SST-2"][10:]
    log.write_text(json.dumps(saved))

    assert len(re.findall(r"\| 20 +\| \d+\.\d% +\|", whole)) == 4
    assert table() == whole
