"""Code that several test folders share."""

import pytest

pytest.register_assert_rewrite("tests.support.checks")
