"""False-accept rates hold for new people, and not only for new samples."""

import re

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from metriclearn import Gallery, PairClassifier
from metriclearn._threads import start_workers
from metriclearn.metrics._thresholds import nearest_other_ids
from tests.support import seeds


def people(rng, n_people, n_each):
    """A person's samples are so alike that more of them say little about other people."""
    ids = np.repeat(np.arange(n_people), n_each)
    return rng.normal(size=(n_people, 6))[ids] + 0.1 * rng.normal(size=(len(ids), 6)), ids


@pytest.mark.parametrize(
    ("n_enrolled", "volunteers", "n_each", "rate"),
    [
        (10, range(10, 160), 5, 0.01),
        (10, range(10, 510), 1, 0.01),
        (200, range(200), 2, 0.01),
        (20, range(20), 20, 0.1),
        (2, range(30), 5, 0.1),
    ],
)
def test_the_mean_rate_over_draws_of_new_people_holds(n_enrolled, volunteers, n_each, rate):
    rng, rates = np.random.default_rng(0), []
    for _ in range(100):
        X, ids = people(rng, volunteers.stop, n_each + 1)
        is_first = np.arange(len(X)) % (n_each + 1) == 0
        enrolled, asked = is_first & (ids < n_enrolled), ~is_first & (ids >= volunteers.start)
        gallery = Gallery(None, n_jobs=1).enroll(X[enrolled], ids[enrolled])
        gallery.calibrate(X[asked], ids[asked], rate)
        strangers, _ = people(rng, 400, 1)
        rates.append(np.mean(cdist(strangers, X[enrolled]).min(axis=1) <= gallery.threshold))
    assert 0.2 * rate < np.mean(rates) <= rate


@pytest.mark.parametrize(("n_people", "rate"), [(2, 0.01), (20, 0.01), (150, 0.01), (5, 0.1)])
def test_a_refusal_says_exactly_how_many_more_people_are_needed(n_people, rate):
    rng = np.random.default_rng(0)
    X, ids = people(rng, n_people, 1000 // n_people)
    gallery = Gallery(None).enroll(X, ids)
    with pytest.raises(ValueError, match=f"from {n_people} people") as refusal:
        gallery.calibrate(X, ids, rate)
    assert gallery.threshold is None
    more, reachable = re.search(r"(\d+) more people.* least (.*)\.$", str(refusal.value)).groups()
    both = np.vstack([X, people(rng, int(more), 1)[0]]), [*ids, *[None] * int(more)]
    with pytest.raises(ValueError, match=" 1 more people"):
        gallery.calibrate(both[0][:-1], both[1][:-1], rate)
    assert gallery.calibrate(*both, rate).threshold < gallery.calibrate(X, ids, 0.9).threshold
    assert gallery.calibrate(X, ids, float(reachable)).threshold > 0


def test_strangers_need_no_ids_and_repeating_a_person_changes_nothing():
    X, ids = people(np.random.default_rng(0), 320, 1)
    gallery, nearest = Gallery(None).enroll(X[:20], ids[:20]), cdist(X[20:], X[:20]).min(axis=1)
    assert gallery.calibrate(X[20:]).threshold == pytest.approx(np.sort(nearest)[1])
    rows = np.r_[20:320, [20 + nearest.argmax()] * 5000]
    assert gallery.calibrate(X[rows], ids[rows]).threshold == pytest.approx(np.sort(nearest)[1])


@given(seeds)
def test_the_nearest_other_id_is_that_of_a_full_table(seed):
    rng = np.random.default_rng(seed)
    rows, ids = rng.integers(0, 30, (700, 3)) + 1e6, rng.integers(0, rng.integers(1, 6), 700)
    queries, names = rng.integers(0, 30, (40, 3)) + 1e6, rng.integers(0, 7, 40)
    with start_workers(2) as workers:
        parts = [(rows[:9], ids[:9]), (rows[9:], ids[9:])]
        found, enrolled = nearest_other_ids(parts, queries, names, workers)
    assert enrolled == set(ids)
    assert_allclose(found, cdist(queries, rows).min(1, where=names[:, None] != ids, initial=np.inf))


@pytest.mark.parametrize(("n_people", "n_pairs"), [(25, 600), (1000, 30)])
def test_the_rate_of_a_pair_classifier_holds_for_new_people(n_people, n_pairs):
    rng, rates = np.random.default_rng(0), []
    for _ in range(30):
        X, ids = people(rng, n_people, 4)
        pairs = np.vstack([[[0, 1]], rng.integers(0, len(X), (n_pairs, 2))])
        model = PairClassifier(None, threshold="false_accept", false_accept_rate=0.1)
        model.fit(X[pairs], np.equal(*ids[pairs.T]), ids[pairs])
        rates.append(model.predict(people(rng, 2000, 1)[0].reshape(-1, 2, 6)).mean())
    assert 0.04 < np.mean(rates) <= 0.1


def test_a_pair_classifier_claims_no_rate_from_a_handful_of_people():
    X, ids = people(np.random.default_rng(0), 3, 20)
    pairs = np.column_stack(np.triu_indices(60, 1))
    with pytest.warns(UserWarning, match="not assured for new people"):
        PairClassifier(None, threshold="false_accept").fit(X[pairs], np.equal(*ids[pairs.T]))


def test_a_pair_classifier_counts_people_when_it_warns():
    X, ids = people(np.random.default_rng(0), 12, 5)
    pairs = np.column_stack(np.triu_indices(60, 1))
    same, model = np.equal(*ids[pairs.T]), PairClassifier(None, threshold="false_accept")
    with pytest.warns(UserWarning, match="of 12 people.* 87 more people"):
        model.fit(X[pairs], same)
    assert not model.predict(X[pairs[~same]]).any()
