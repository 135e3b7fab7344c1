"""The statistics of `fit` agree with scikit-learn, and report what new rows will get."""

import numpy as np
import pytest

from kvgrove.labels.fit import regression
from kvgrove.labels.fit.head import Head


def blobs(count, width, gap, seed=0, shares=(1 / 3,) * 3):
    centres = gap * np.random.default_rng(9).normal(size=(len(shares), width))
    random = np.random.default_rng(seed)
    kinds = random.choice(len(shares), count, p=shares)
    features = 5 + centres[kinds] + random.normal(size=(count, width))
    return features.astype(np.float32), np.eye(len(shares))[kinds]


@pytest.mark.parametrize(("count", "width"), [(20, 50), (50, 20)])
def test_ridge_is_that_of_scikit_learn_with_each_row_left_out(count, width):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import LeaveOneOut, cross_val_predict
    from sklearn.preprocessing import scale

    features, targets = blobs(count, width, 0.5)
    rows = np.c_[scale(features.astype(float)) / width**0.5, np.ones(count)]
    ridge = regression.Ridge(features)

    for penalty, (left_out, dual) in zip((0.03, 0.15, 0.7), ridge.solutions(targets), strict=True):
        theirs = Ridge(penalty, fit_intercept=False)
        expected = cross_val_predict(theirs, rows, targets, cv=LeaveOneOut())
        weights, intercepts = ridge.coefficients(dual, 2.0)
        fitted = 2 * theirs.fit(rows, targets).predict(rows)
        assert left_out == pytest.approx(expected, abs=1e-4)
        assert features @ weights.T + intercepts == pytest.approx(fitted, abs=1e-4)


@pytest.mark.parametrize("multiple", [False, True])
def test_the_link_recovers_a_temperature_and_biases(multiple):
    random = np.random.default_rng(0)
    scores, bias = random.normal(size=(5000, 3)), np.array([1.0, 0.0, -1.0])
    probs = regression.probabilities(2 * scores + bias, multiple)
    targets = 1.0 * (
        random.random(probs.shape) < probs if multiple else random.multinomial(1, probs)
    )

    link = regression.fit_link(scores, targets, multiple, 1.0)

    assert [link.scale, *link.bias] == pytest.approx([2, *bias], abs=0.12)


@pytest.mark.parametrize("shares", [(1 / 3,) * 3, (0.9, 0.1)])
@pytest.mark.parametrize("gap", [0, 0.2])
def test_accuracy_and_probabilities_hold_on_new_rows(gap, shares):
    new, truths = blobs(2000, 200, gap, 99, shares)
    errors, sureness = [], []
    for seed in range(6):
        features, targets = blobs(100, 200, gap, seed, shares)
        ridge = regression.Ridge(features)
        scores, duals = zip(*ridge.solutions(targets), strict=True)
        best = regression.select(scores, targets, False, 10.0)
        weights, intercepts = ridge.coefficients(duals[best.candidate], best.link.scale)
        probs = regression.probabilities(new @ weights.T + intercepts + best.link.bias, False)
        accuracy = np.mean(probs.argmax(1) == truths.argmax(1))
        errors.append(np.mean(best.held_out.argmax(1) == targets.argmax(1)) - accuracy)
        sureness.append(probs.max(1).mean() - accuracy)

    assert abs(np.mean(errors)) < 0.05
    assert abs(np.mean(sureness)) < 0.06


def test_a_head_adds_its_products_in_rising_order():
    random = np.random.default_rng(0)
    weights, features = random.normal(size=(2, 999)).astype(np.float32), random.normal(size=999)
    features = (features * 10.0 ** random.integers(-6, 6, 999)).astype(np.float32)
    expected = [0.0, 0.0]
    for option in range(2):
        for weight, feature in zip(weights[option].tolist(), features.tolist(), strict=True):
            expected[option] += weight * feature

    assert Head("", False, weights, np.zeros(2)).logits(features) == expected
