"""Which tests of the public interface also run on the transformers backend, and how."""

import numpy as np

from tests.support import checks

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
_NATIVE_ONLY = set()

# Another batch shape can round a key the other way. A wrong key moves a logit by about 1.
TOLERANCE = 0.01


def runs_on_both(test):
    file = f"{test.path.parent.name}/{test.path.name}"
    return file in _FILES and test.name not in _NATIVE_ONLY


def assert_nearly_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert np.isfinite(expected).all()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def tolerate_rounding(module, monkeypatch):
    """For this one test. Tokens and the counts of reuse must still be equal."""
    for owner in (checks, module):
        monkeypatch.setattr(owner, "assert_same_bits", assert_nearly_same, raising=False)
