import math
import warnings
from fractions import Fraction

import numpy as np
import pytest

import kvgrove
from tests.support.checks import work
from tests.support.reference import log_softmax
from tests.support.tiny import random_ids
from tests.support.tiny_tokenizer import byte_ids

pytestmark = [pytest.mark.all_backends, pytest.mark.filterwarnings("ignore:.*of the probability")]

PROMPT = "the story was good.\nRating: "


def brute_force(folder, cases):
    """The probability of each option of each case, from transformers and nothing of ours."""
    import tokenizers
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows, vocabulary = {}, tokenizer.get_vocab()
    digits = {token for text, token in vocabulary.items() if text.isascii() and text.isdigit()}
    ends_in_a_digit = {token for text, token in vocabulary.items() if text[-1] in "0123456789"}

    def probability(ids, start):
        if tuple(ids[:-1]) not in rows:
            with torch.inference_mode():
                logits = model(torch.tensor([ids[:-1]])).logits[0].numpy()
            rows[tuple(ids[:-1])] = log_softmax(logits)
        logprobs = rows[tuple(ids[:-1])]
        return math.exp(sum(logprobs[i - 1, ids[i]] for i in range(start, len(ids))))

    for prompt, options, end in cases:
        own = tokenizer.encode(prompt).ids
        wholes = [tokenizer.encode(f"{prompt}{option}{end or ''}").ids for option in options]
        start = max(n for n in range(len(own) + 1) if all(w[:n] == own[:n] for w in wholes))
        left = {tuple(whole): probability(whole, start) for whole in wholes}
        numbers = {whole for whole in left if whole[-1] in ends_in_a_digit}

        def take_out_longer_numbers(whole, left=left, start=start, numbers=numbers):
            left[whole] -= sum(probability([*whole, digit], start) for digit in digits)
            numbers.remove(whole)

        for option, whole in zip(options, left, strict=True):
            goes_on = any(other[: len(whole)] == whole != other for other in left)
            if whole in numbers and (goes_on or str(option).strip() == "1"):
                take_out_longer_numbers(whole)
        # From the longest down, take what is left of each option out of all that begin it.
        for longer in sorted(left, key=len, reverse=True):
            for shorter in left:
                is_start = len(shorter) < len(longer) and longer[: len(shorter)] == shorter
                if is_start and longer[len(shorter)] not in digits:
                    left[shorter] -= left[longer]
        while likely := [
            n for n in numbers if left[n] >= min(max(left.values()), sum(left.values()) / 4)
        ]:
            take_out_longer_numbers(likely[0])
        yield np.array(list(left.values()))


def largest_error(engine, folder, cases):
    errors = []
    for (prompt, options, end), expected in zip(cases, brute_force(folder, cases), strict=True):
        scores = engine.score(prompt, options, end=end)
        assert list(scores.probs) == list(options)
        errors.append(np.abs(list(scores.probs.values()) - expected / expected.sum()).max())
        errors.append(np.abs(np.exp(list(scores.logprobs.values())) - expected).max())
        errors.append(abs(scores.mass - expected.sum()))
    return max(errors)


@pytest.mark.parametrize("model", ["smollm", "gpt2"])
def test_scores_are_those_of_transformers(request, model):
    cases = [
        ("A fine film. Rating out of 10: ", range(11), None),
        ("7, 8, 9,", [" 1", " 10", " 100", " 2"], None),
        ("Count: 8, 9, ", [1, 10, 9], ","),
        ("He flew to", [" New York", " New Delhi", " London"], None),
    ]
    engine, folder = (request.getfixturevalue(name) for name in (model, f"{model}_folder"))

    error = largest_error(engine, folder, cases)

    print(f"{model}: the largest error in a probability is {error:.2g}")
    assert error <= 0.02


def test_nearest_extensions_are_taken_out_of_an_option(engine):
    def whole(option):
        return math.exp(math.fsum(engine.logprobs(PROMPT + option, last=len(option)).tolist()))

    scores = engine.score(PROMPT, ["ABB", "A", "AB", "AC", "C", "CDE"])

    assert {option: math.exp(value) for option, value in scores.logprobs.items()} == pytest.approx(
        {
            "A": whole("A") - whole("AB") - whole("AC"),
            "AB": whole("AB") - whole("ABB"),
            "C": whole("C") - whole("CDE"),
            **{option: whole(option) for option in ("ABB", "AC", "CDE")},
        },
        rel=1e-9,
        abs=0,
    )
    assert scores.mass == pytest.approx(whole("A") + whole("C"), rel=1e-9)


def exactly(engine, prompt, number):
    """The probability that the tiny model writes `number`, and then no digit."""
    text = str(number)
    after = np.exp(log_softmax(engine.logits(prompt + text)))[byte_ids("0123456789")].sum()
    return math.exp(engine.logprobs(prompt + text, last=len(text)).sum()) * (1 - after)


@pytest.mark.parametrize("options", [range(1, 6), range(11), [1, 1.5, 2], ["1", "2"]], ids=repr)
def test_a_longer_number_counts_neither_for_1_nor_for_a_likely_option(engine, options):
    for prompt in (PROMPT, "A", "the tree is "):
        scores = engine.score(prompt, options)
        for option, prob in scores.probs.items():
            if str(option) == "1" or option == scores.best or prob >= 0.25:
                longer = exactly(engine, prompt, 1.5) if option == 1 and 1.5 in options else 0
                expected = exactly(engine, prompt, option) - longer
                assert math.exp(scores.logprobs[option]) == pytest.approx(expected, rel=1e-4)


def test_a_real_model_that_wants_two_digits_has_a_low_mass_on_one(smollm):
    prompt = "7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, "
    (row,) = smollm.fill("{start}{next:1..5}.", [{"start": prompt}])
    (split,) = smollm.fill("{start}{tens:1..5}{ones:0..9}", [{"start": prompt}])

    assert smollm.score(prompt, range(1, 6)).mass < 0.1
    assert smollm.score("7, 8, 9, ", range(1, 6)).mass < 0.1
    assert row.scores["next"].mass < 0.1
    assert split.values == {"tens": 2, "ones": 3}


def test_checked_numbers_have_equal_bits_in_a_batch_with_little_memory(new_engine):
    prompts, roomy = [f"{n} {'ABCDEFGHIJ' * 9}: " for n in range(20)], new_engine()
    tight = new_engine(memory=384 * roomy._instance.layout.bytes_per_token)
    with work(tight) as done:
        batch = tight.score(prompts, range(10))

    assert [s.logprobs for s in batch] == [roomy.score(p, range(10)).logprobs for p in prompts]
    assert done.evicted > 0
    assert done.computed <= 1.1 * sum(map(len, prompts))


def test_an_end_is_scored_with_each_option(engine):
    ended = engine.score(PROMPT, [1, 10], end="<|im_end|>")

    spelled = engine.score(PROMPT, ["1<|im_end|>", "10<|im_end|>"])
    assert list(ended.logprobs.values()) == list(spelled.logprobs.values())
    assert ended.logprobs[1] == math.fsum(engine.logprobs(PROMPT + "1<|im_end|>", last=2).tolist())


def test_options_that_merge_with_the_prompt_are_scored_from_the_last_shared_token(engine):
    scores = engine.score("it was ", ["with", "X"])  # " with" is one token, and " X" two.

    assert scores.logprobs["with"] == engine.logprobs("it was with", last=1)[0]
    assert scores.logprobs["X"] == math.fsum(engine.logprobs("it was X", last=2).tolist())


def test_the_fields_agree_with_each_other(engine):
    scores = engine.score(PROMPT, range(11))

    assert sum(scores.probs.values()) == pytest.approx(1)
    assert scores.probs[scores.best] == max(scores.probs.values())
    assert scores.expected == pytest.approx(sum(n * p for n, p in scores.probs.items()))
    assert scores.probs[3] == pytest.approx(math.exp(scores.logprobs[3]) / scores.mass)
    assert (scores.prompt_tokens, scores.cached_tokens) == (len(engine.tokenize(PROMPT)), 0)
    assert engine.score(PROMPT, range(11)).cached_tokens == scores.prompt_tokens - 1


@pytest.mark.parametrize(
    ("options", "is_number"),
    [
        ([0.5, 2, Fraction(1, 3)], True),
        (np.arange(3), True),
        (["1", "2"], False),
        ([True, False], False),
    ],
)
def test_only_numbers_have_an_expected_value(engine, options, is_number):
    assert (engine.score(PROMPT, options).expected is not None) == is_number


def test_long_options_do_not_underflow(engine):
    scores = engine.score(PROMPT, ["AB" * 200, "BA" * 200])

    assert (scores.mass, sum(scores.probs.values())) == (0, 1)
    assert all(math.isfinite(value) for value in scores.logprobs.values())


def test_a_plain_option_is_no_control_token(engine):
    text = "<|im_end|>"

    assert engine.score("A", [kvgrove.plain(text)]).mass < engine.score("A", [text]).mass / 1000


def test_a_batch_equals_each_prompt_alone(new_engine):
    engine = new_engine()
    prompts = [PROMPT, random_ids(70), engine.context(PROMPT) + "A", PROMPT]

    batch = engine.score(prompts, iter([1, 10, "yes", "no"]))

    alone = [new_engine().score(prompt, [1, 10, "yes", "no"]) for prompt in prompts]
    assert [scores.logprobs for scores in batch] == [scores.logprobs for scores in alone]
    assert engine.score([], [1, 2]) == []


def test_rating_computes_the_rubric_once_and_a_few_more_tokens_an_item(engine):
    rubric = engine.context(random_ids(2000), prefill=False)
    items = [rubric + [100 + n] + f"{n:02} " + PROMPT for n in range(64)]

    with work(engine) as rating:
        scores = engine.score(items, range(11))

    own_tokens = sum(len(item) - 2000 for item in items)
    assert 64 <= rating.computed - 2000 - own_tokens <= 64 * 4  # The 1, and the likely numbers.
    assert sum(s.prompt_tokens - s.cached_tokens for s in scores) == 2000 + own_tokens


def test_a_low_mass_warns_and_names_what_the_model_wanted(smollm):
    prompt = "Rating: 4\nRating: 2\nRating:"

    with pytest.warns(UserWarning, match=r"only 0\.0.*wanted to write ' '") as caught:
        smollm.score(prompt, range(10))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert smollm.score(prompt + " ", range(10)).mass > 0.5

    assert [warning.filename for warning in caught] == [__file__]


def test_a_batch_warns_once(engine):
    with pytest.warns(UserWarning, match="3 of 3 prompts") as caught:
        engine.score(["A", "B", "C"], ["XYZ"])

    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "end", "cause"),
    [("yes", None, "a list"), (5, None, "a list"), ([[1]], None, "no text"), ([1], 10, "end must")],
)
def test_bad_options_are_refused(engine, options, end, cause):
    with pytest.raises(kvgrove.InvalidRequest, match=cause):
        engine.score(PROMPT, options, end=end)


def test_a_bad_item_is_named_before_any_work(new_engine):
    engine = new_engine(context_size=40)

    with work(engine) as failing:
        with pytest.raises(kvgrove.InvalidRequest, match=r"1.*merges with the prompt's first"):
            engine.score([PROMPT, " "], ["the", "a"])
        with pytest.raises(kvgrove.ContextOverflow, match=r"1.*41 tokens.*40"):
            engine.score([PROMPT, "A" * 40], [1, 10])

    assert failing.computed == 0
    assert engine.score("A" * 40, [1, 2]).prompt_tokens == 40
