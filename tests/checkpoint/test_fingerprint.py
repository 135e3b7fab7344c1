from kvgrove.checkpoint.fingerprint import Fingerprint, digest

PARTS = {"weights": "w", "tokenizer": "t"}


def test_fields_cannot_run_together():
    keys = [
        digest("ab", "c"),
        digest("a", "bc"),
        digest("abc"),
        digest("abc", ""),
        digest("\ud800"),
    ]

    assert len(set(keys)) == len(keys)


def test_the_digest_never_changes_because_stored_state_is_keyed_by_it():
    assert (
        Fingerprint(PARTS, "fma-1").digest
        == "bbaa80653fc9302f0aba8804aade47cff4818b0a5c240d68ab85a1b58cb3954a"
    )


def test_other_arithmetic_is_the_same_model():
    first, second = Fingerprint(PARTS, "fma-1"), Fingerprint(PARTS, "fma-2")

    assert first.digest != second.digest
    assert first.model_digest == second.model_digest
    assert first.differences(second) == []


def test_differences_name_changed_and_absent_parts():
    first = Fingerprint(PARTS, "fma-1")
    second = Fingerprint({**PARTS, "weights": "x", "adapter": "a"}, "fma-1")

    assert first.model_digest != second.model_digest
    assert first.differences(second) == second.differences(first) == ["adapter", "weights"]


def test_the_order_of_parts_does_not_matter():
    first = Fingerprint(PARTS, "fma-1")
    second = Fingerprint(dict(reversed(PARTS.items())), "fma-1")

    assert len({first, second}) == 1
    assert first.digest == second.digest
