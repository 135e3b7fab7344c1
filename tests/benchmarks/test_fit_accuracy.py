"""The benchmark of `fit` reads its sets, and goes on from its log."""

import pytest

from benchmarks import fit_accuracy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:No known row")]


def test_a_run_that_goes_on_adds_only_what_is_missing(tiny_folder, tmp_path, capsys):
    trec, banking = tmp_path / "trec.txt", tmp_path / "banking.csv"
    trec.write_text("".join(f"{['LOC:city', 'NUM:date'][n % 2]} Ask {n}\n" for n in range(40)))
    banking.write_text("text,category\n" + "".join(f"Card {n},c_{n % 3}\n" for n in range(40)))

    def table(*more):
        flags = ["-m", tiny_folder, "--log", tmp_path / "log", "--threads", 1, "--quick", *more]
        fit_accuracy.main(list(map(str, flags)))
        return capsys.readouterr().out

    first = table("--trec", trec)
    both = table("--trec", trec, "--banking77", banking, "--methods", "fit", "shuffled")

    (seconds,) = (line.split("CPU")[1][:14] for line in first.splitlines() if "CPU sec" in line)
    assert seconds in both
    assert (both.count("TREC"), both.count("Banking77"), both.count("says no gain")) == (3, 2, 2)
