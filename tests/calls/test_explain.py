import pytest

from kvgrove.frontend import branches, page_bytes, tokenizer_of
from tests.support.checks import work
from tests.support.tiny import random_ids
from tests.support.toy import toy_engine

pytestmark = pytest.mark.all_backends


@pytest.mark.parametrize(
    ("cached", "prompt", "reason", "reused"),
    [
        ("ABCDEF", "ABCDEF", "hit", 5),
        ("ABCDEF", "ABC", "hit", 2),
        ("ABCDEF", "ABCDEFGH", "new", 6),
        ("ABCDEF", "XYZ", "new", 0),
        ("ABCDEF", "ABCXYZ", "diverged", 3),
        ("A" * 32 + "B", "A" * 32 + "C", "diverged", 32),
        ("AB the story", "AB then we", "diverged", 2),
        ("AB\n\n", "AB\n\nC", "retokenized", 2),
        ("AB ", "AB with", "retokenized", 2),
        ("AB with them", "AB ", "diverged", 2),
        ("AB with them", "AB wit", "retokenized", 2),
    ],
)
def test_explain_foretells_the_call_and_computes_nothing(engine, cached, prompt, reason, reused):
    engine.context(cached)

    with work(engine) as explaining:
        explanation = engine.explain(prompt)

    reply = engine.generate(prompt, max_tokens=1)
    assert (explaining.computed, explaining.cached) == (0, 0)
    assert explanation.reason == reason
    assert explanation.cached_tokens == reply.cached_tokens == reused
    assert explanation.prompt_tokens == reply.prompt_tokens
    assert str(explanation).startswith(f"{reason}: {reused} of {reply.prompt_tokens} tokens")


def test_the_story_shows_both_sides_of_the_fork(engine):
    engine.context("it was a good one")

    assert str(engine.explain("it was a bad one")).splitlines()[2:5] == [
        "  after   'it was a'",
        "  prompt  ' bad one'",
        "  cached  ' good one'",
    ]


def test_the_story_shows_the_two_spellings(engine):
    engine.context("AB\n\n")

    assert str(engine.explain("AB\n\nC")).splitlines()[3:5] == [
        r"  prompt  '\n' '\n' 'C'",
        r"  cached  '\n\n'",
    ]


def test_another_spelling_is_found_among_many_branches(engine):
    engine.context("AB\n\n")
    engine.logits([[*engine.tokenize("AB"), token, 9] for token in range(100, 200)])

    assert engine.explain("AB\n\nC").reason == "retokenized"


def test_sharing_only_bos_is_no_divergence(new_engine, tiny_model):
    engine = new_engine(tiny_model(add_bos=True))
    engine.context("ABC")

    assert engine.explain("XYZ").reason == "new"


@pytest.mark.parametrize("pressure", [170, 250])
@pytest.mark.native_only  # It counts bytes in the native layout, which pads the heads.
def test_an_evicted_prompt_is_told_from_a_new_one(new_engine, pressure):
    engine = new_engine(memory=128 * 1024)  # 256 tokens
    prompt = random_ids(150)
    engine.context(prompt)
    engine.context(random_ids(pressure, seed=1))

    explanation = engine.explain(prompt)

    assert explanation.reason == "evicted"
    assert engine.explain(random_ids(150, seed=2)).reason == "new"
    assert explanation.cached_tokens == engine.generate(prompt, max_tokens=1).cached_tokens < 149


def test_what_is_on_disk_counts(new_engine, tmp_path):
    with new_engine(cache_dir=tmp_path) as first:
        first.context(random_ids(200))
    engine = new_engine(cache_dir=tmp_path)

    explanation = engine.explain(random_ids(210))

    assert "on disk" in str(explanation)
    assert explanation.cached_tokens == engine.generate(random_ids(210), max_tokens=1).cached_tokens


def test_explain_sees_nothing_of_another_scope(engine):
    engine.context("ABCSECRET", scope="alice")

    explanation = engine.explain(engine.context("ABCD", prefill=False, scope="bob"))

    assert (explanation.reason, explanation.cached_tokens) == ("new", 0)
    assert "SECRET" not in str(explanation)


def test_the_tree_has_a_line_for_each_run_between_forks(engine):
    assert engine.tree() == "Nothing is cached."
    for text in ("ABCDEF\n", "ABCDEG", "ABCH"):
        engine.context(text)

    with engine.context("ABCD").pin():
        lines = engine.tree().splitlines()

    assert lines == [
        " tokens   total",
        "      3       3  'ABC'  [pinned]",
        "      1       4  ├─ 'D'  [pinned]",
        "      1       5  │  └─ 'E'",
        "      2       7  │     ├─ 'F\\n'",
        "      1       6  │     └─ 'G'",
        "      1       4  └─ 'H'",
    ]


def test_a_large_tree_fits_a_screen_and_says_what_it_left_out(engine):
    head = engine.tokenize("START" + "\x1b[2J\n" * 100 + "END")
    engine.logits([[*head, token] for token in range(100, 400)])

    lines = engine.tree().splitlines()

    assert len(lines) <= 50
    assert all(len(line) <= 100 and line.isprintable() for line in lines)
    assert any("'START" in line and "END'" in line for line in lines)
    assert lines[-2].endswith(f"└─ {300 - len(lines[2:-2])} more")
    assert lines[-1] == "Only the 40 most used runs are shown."


def test_another_word_after_a_space_is_a_divergence(engine):
    engine.context("AB ")
    engine.context("AB the story")

    assert engine.explain("AB with").reason == "diverged"


def test_a_fork_inside_a_character_shows_whole_characters(engine):
    engine.context("Mood: 😀 the")
    engine.context("Mood: 😡 the")

    lines = str(engine.explain("Mood: 😢 the")).splitlines()

    assert lines[2:4] == ["  after   …'ood: '", "  prompt  '😢 the'"]
    assert sorted(lines[4:6]) == ["  cached  '😀 the'", "  cached  '😡 the'"]
    assert sorted(line.split("'")[1] for line in engine.tree().splitlines()[1:]) == [
        "Mood: ",
        "😀 the",
        "😡 the",
    ]


def test_runs_that_begin_alike_are_shown_once(engine):
    for ending in "XYZ":
        engine.context("ABC" + "D" * 12 + ending)

    assert str(engine.explain("ABCE")).count("  cached  ") == 1


@pytest.mark.native_only
def test_a_prompt_that_would_be_refused_says_so(new_engine):
    engine = new_engine(memory=128 * 1024, context_size=400)  # 256 tokens

    fits, memory, context = (str(engine.explain("A" * length)) for length in (256, 300, 401))

    assert "refused" not in fits
    assert memory.endswith("refused: the prompt's state does not fit in memory.")
    assert context.endswith("refused: the prompt is longer than the model's context.")


@pytest.mark.native_only
def test_tokens_that_are_replayed_do_not_count_as_cached(engine):
    with toy_engine(tokenizer_of(engine), recurrent=True) as hybrid:
        hybrid.context([1] * 100)
        prompt = [1] * 50 + [2]

        explanation = hybrid.explain(prompt)

        assert explanation.cached_tokens == hybrid.generate(prompt, max_tokens=1).cached_tokens < 50
    assert f"last {50 - explanation.cached_tokens} tokens of the match are" in str(explanation)


@pytest.mark.native_only
def test_a_shared_start_keeps_its_hits_and_its_size_as_its_branches_are_evicted(new_engine):
    engine = new_engine(memory=128 * 1024)  # 8 pages
    for chat in range(30):
        engine.logits([*range(10, 20), 100 + chat, 7, 8])

    [start] = branches(engine, None, limit=20)

    assert (len(start.tokens), start.hits, len(start.children)) == (10, 29, 8)
    assert {child.hits for child in start.children} == {0}
    assert start.bytes == page_bytes(engine) * 10 // 32
