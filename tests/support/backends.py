"""Which tests of the public interface also run on the transformers backend, and how."""

import os

import numpy as np
import pytest

from tests.support import checks

DEVICE = os.environ.get("KVGROVE_TEST_DEVICE", "cpu")  # Such as "cuda".

# Every test of these files that loads its engines with `new_engine` runs on both backends.
_FILES = {
    "contexts/test_constraints.py",
    "contexts/test_contexts.py",
    "contexts/test_explain.py",
    "contexts/test_scores.py",
    "contexts/test_text_faults.py",
    "contexts/test_variants.py",
    "engine/test_bad_input.py",
    "engine/test_cache_memory.py",
    "engine/test_cache_reuse.py",
    "engine/test_generate.py",
    "engine/test_jobs.py",
    "engine/test_sampling.py",
    "fill/test_fill.py",
    "fill/test_fill_cache.py",
    "models/test_adapters.py",
    "models/test_rope.py",
    "storage/test_exchange.py",
    "storage/test_storage_restore.py",
    "storage/test_storage_tier.py",
}
_NATIVE_ONLY = {
    # These count bytes in the native layout, which pads the tiny model's heads.
    "test_an_evicted_prompt_is_told_from_a_new_one",
    "test_variants_share_the_memory_budget",
    # These start a process that loads natively.
    "test_files_restore_in_any_order_in_another_process",
    "test_a_process_that_never_closes_leaves_prompt_and_reply",
    # It runs on both by itself.
    "test_a_stretched_and_adapted_model_at_8000_tokens",
}
_LONG = {
    "test_a_constrained_reply_is_the_same_however_it_is_computed",
    "test_a_small_memory_changes_no_row_and_computes_little_again",
    "test_callers_on_many_threads_get_what_they_would_alone",
    "test_clear_leaves_a_running_job_alone",
    "test_fuzzed_files_give_a_state_error_or_the_right_logits",
    "test_sixteen_requests_that_fit_only_one_by_one",
    "test_slide_goes_past_the_last_position_of_a_learned_table",
}

# Another batch shape can round a key the other way. A wrong key moves a logit by about 1.
TOLERANCE = 0.01


def runs_on_both(test):
    file = f"{test.path.parent.name}/{test.path.name}"
    return file in _FILES and test.name not in _NATIVE_ONLY


def mark_slow(tests):
    """On transformers, the default run has the first case of each test, and `-m slow` the rest."""
    seen = set()
    for test in tests:
        if hasattr(test, "callspec") and test.callspec.params.get("on_backend") == "transformers":
            if (test.path, test.originalname) in seen or test.originalname in _LONG:
                test.add_marker(pytest.mark.slow)
            seen.add((test.path, test.originalname))


def assert_nearly_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert np.isfinite(expected).all()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def tolerate_rounding(module, monkeypatch):
    """For this one test. Tokens and the counts of reuse must still be equal.

    In float32, another batch changes about one sampled token in a thousand, and these tests would
    fail at random. So the model runs in float64 here, and in float32 in tests/backends.
    """
    import torch

    from kvgrove.backends.transformers import loading

    load = loading.load_model
    monkeypatch.setattr(loading, "_FULL_TYPE", torch.float64)
    monkeypatch.setattr(loading, "load_model", lambda *given: load(*given[:-1], portable=True))
    for owner in (checks, module):
        monkeypatch.setattr(owner, "assert_same_bits", assert_nearly_same, raising=False)
