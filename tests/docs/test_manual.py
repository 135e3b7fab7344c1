"""The Python in the manual runs, page by page, on tiny models."""

import re
import shutil
from pathlib import Path

import pytest

import kvgrove
from tests.support import chats
from tests.support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore::kvgrove.LowMassWarning")

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run_page(tiny_folder, tmp_path, monkeypatch):
    """Runs a page's examples in order, with `folder` as every model. Returns their variables."""
    load, engines = kvgrove.load, []
    monkeypatch.chdir(tmp_path)

    def run(page, folder=tiny_folder, **names):
        def load_tiny(model, **keywords):
            keywords.pop("revision", None)  # A folder has none.
            model = folder if isinstance(model, str) else model
            engines.append(load(model, **keywords | {"threads": 1}))
            return engines[-1]

        monkeypatch.setattr(kvgrove, "load", load_tiny)
        for example in examples(page):
            exec(example, names)
        return names

    yield run
    for engine in engines:
        engine.close()


def test_the_readme(run_page, capsys):
    run_page("README.md")

    assert "Unfitted accuracy" in capsys.readouterr().out


def test_the_guide(run_page, capsys):
    names = run_page("docs/guide.md")

    assert names["second"].cached_tokens >= len(names["engine"].tokenize(names["opening"]))
    assert "diverged: " in capsys.readouterr().out


def test_generating(run_page):
    names = run_page("docs/generate.md")

    assert re.fullmatch(r"\d{4}", names["year"])
    assert names["report"].sky in ("clear", "rain", "snow")


def test_chats(run_page, model_says, tmp_path):
    model_says('<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>')

    names = run_page("docs/chat.md", chats.write_chat_model(tmp_path, chats.TEMPLATES["tagged"]))

    assert names["messages"][2]["content"] == "Snow in Oslo, -7 degrees."
    assert names["part"].call["function"]["arguments"] == {"city": "Oslo"}


def test_a_saved_document_hits_on_a_template_that_writes_the_date(run_page, tiny_model):
    names = run_page("docs/saved-state.md", tiny_model(chat_template=chats.DATED))

    saved = names["engine"].restore("document.safetensors")
    assert saved.text.startswith("2026, 31 January")
    assert names["reply"].cached_tokens >= len(saved)
    assert names["book"].text == names["document"]


def test_questions(run_page, capsys):
    names = run_page("docs/questions.md")

    assert list(names["labelled"])[:3] == ["ticket", "true_team", "refund"]
    assert "Accuracy" in capsys.readouterr().out


def test_learning_from_known_answers(run_page):
    names = run_page("docs/fit.md")

    assert "team_prob" in names["labelled"]
    assert "team" in names["classifier"].report.unfitted_accuracy


def test_templates(run_page):
    assert set(run_page("docs/templates.md")["moods"]) <= {"good", "bad"}


def test_variants(run_page, tiny_model):
    names = run_page("docs/variants.md", tiny_model(layers=30))

    assert len(names["lens"]) == 3
    assert Path("map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", ["reference", "models", "loading", "quantized"])
def test_the_pages_on_loading(run_page, page):
    assert run_page(f"docs/{page}.md")["engine"].exact


def test_the_transformers_backend(run_page, tiny_folder):
    # transformers takes a folder of that name before it asks the hub.
    shutil.copytree(tiny_folder, "HuggingFaceTB/SmolLM2-135M-Instruct")

    assert not run_page("docs/transformers.md")["engine"].exact


def test_both_ways_to_rate_stories_agree(tiny_folder):
    given = {"name": tiny_folder, "rubric": "Rate it.\n", "stories": ["A tree.", "Water was good."]}
    theirs, ours = dict(given), dict(given)

    for example, names in zip(examples("docs/migrating.md"), (theirs, ours), strict=True):
        exec(example, names)
    ours["engine"].close()

    assert ours["ratings"] == pytest.approx(theirs["ratings"], abs=0.05)
    assert ours["ratings"][0] != pytest.approx(ours["ratings"][1], abs=0.05)


def test_the_server(engine, capsys):
    with serving(engine) as server:
        for example in examples("docs/server.md"):
            exec(example.replace("http://127.0.0.1:8000", server.url), {})

    assert re.search(r"[\d.]+ (billing|shipping)$", capsys.readouterr().out)
