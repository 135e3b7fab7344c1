"""Runs each example as a user would, on a tiny model whose words are nonsense."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support import chats

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:.*(mass|probability)")


@pytest.fixture
def run(tiny_folder, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "-m", str(tiny_folder), *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def computed_and_reused(output):
    return map(int, re.search(r"(\d+) tokens computed, (\d+) reused", output).groups())


def test_fill_template_fills_each_record_and_reuses_the_head(run):
    output = run("fill_template.py")

    assert len(re.findall(r"'mood': '(?:good|bad)', 'stars': [1-5], 'topic'", output)) == 3
    computed, reused = computed_and_reused(output)
    assert reused > computed


def test_fill_by_hand_never_computes_a_prompt_again(run):
    output = run("fill_by_hand.py")

    calls = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) tokens reused", output)]
    assert len(calls) == 9
    for index in (1, 2, 4, 5, 7, 8):
        assert calls[index][0] >= calls[index - 1][1]
    assert calls[0][0] == 0
    assert min(calls[3][0], calls[6][0]) > 20


def test_rate_stories_computes_the_rubric_once(run):
    output = run("rate_stories.py")

    assert len(re.findall(r"^\d\.\d  ", output, re.MULTILINE)) == 3
    computed, reused = computed_and_reused(output)
    assert reused > 2 * computed


def test_tree_search_grows_the_opening_and_repeats(run):
    output = run("tree_search.py", "--depth", 2, "--samples", 3)

    assert "level 2: best of 6" in output
    assert re.search(r"forty days\.[^\n]", output)
    assert run("tree_search.py", "--depth", 2, "--samples", 3) == output


def test_layer_sweep_checks_its_judge_and_draws_every_repeat(run, tmp_path):
    picture = tmp_path / "sweep.png"

    output = run("layer_sweep.py", "--step", 1, "--stories", 14, "--tokens", 4, "-o", picture)

    assert re.search(r"another story's ending in \d+ of 12", output)
    assert "On 7 held-out items" in output
    assert "of 3 candidates and 14 items" in output
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_steer_writes_at_three_strengths_and_draws_the_lens(run, tmp_path):
    output = run("steer.py", "-o", tmp_path / "lens.png")

    replies = re.findall(r"^(?:sad|plain|happy) +(.+)", output, re.MULTILINE)
    assert len(replies) == 3
    assert len(set(replies)) > 1
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")


def test_label_frame_shows_the_labels_and_their_accuracy(run):
    output = run("label_frame.py")

    assert re.match(r"\s*ticket +true_team +team +team_prob", output)
    assert re.search(r"Accuracy .* of 24 .* gives 33\.3%", " ".join(output.split()))


def test_linear_probe_finds_nothing_in_the_embedding_of_a_shared_last_token(run):
    accuracies = re.findall(r"layer +\d +(\d+)%", run("linear_probe.py"))

    assert (len(accuracies), accuracies[0]) == (3, "50")


def test_call_tools_runs_a_call_and_reuses_the_first_turn(run, monkeypatch, tmp_path):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Lima"}}\n</tool_call>'
    chats.script(monkeypatch, lambda prompt: "Clear." if "celsius" in prompt else call)

    output = run("call_tools.py", "-m", chats.write_chat_model(tmp_path, chats.TEMPLATES["tagged"]))

    first, result, second, answer = output.splitlines()
    assert (result.endswith('"clear"}'), answer) == (True, "Clear.")
    assert int(second.split()[0]) > int(first.split()[2])


def test_reuse_computes_each_token_of_a_hand_written_loop_once(run):
    output = run("reuse.py")

    passed, computed = map(int, re.search(r"(\d+) tokens passed, (\d+) computed", output).groups())
    assert passed == sum(range(computed - 29, computed + 1))
    assert "└─" in output
