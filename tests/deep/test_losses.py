"""Losses, miners and samplers, against literal loops."""

import sys
from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from pytorch_metric_learning import losses as peer
from scipy.spatial.distance import cdist

from metriclearn.deep import losses, miners
from metriclearn.deep.samplers import BalancedBatchSampler
from tests.support import run_python, seeds


def batch(seed, n_rows=11):
    rng = np.random.default_rng(seed)
    return torch.tensor(rng.uniform(0, 0.8, (n_rows, 4)), requires_grad=True), rng.integers(
        0, 4, n_rows
    )


def square(u, v):
    return ((u - v) ** 2).sum()


def cosine(u, v):
    return u @ v / u.norm() / v.norm()


def mean(values):
    return sum(values) / max(1, len(values))


@given(seeds)
def test_arcface_and_proxy_anchor_agree_with_another_library(seed):
    Z, y = batch(seed)
    Z, y = Z - 0.4, torch.tensor(y)
    directions = torch.tensor(np.random.default_rng(seed + 1).normal(size=(5, 4)))
    directions[y[0]] = 0.01 - Z[0].detach()  # an angle past π, with the margin
    arcface, anchor = peer.ArcFaceLoss(5, 4, np.degrees(0.5), 16), peer.ProxyAnchorLoss(5, 4)
    arcface.W.data, anchor.proxies.data = directions.T, directions
    for kind, theirs in ((losses.ArcFaceLoss, arcface), (losses.ProxyAnchorLoss, anchor)):
        (ours := kind(4, 5)).directions.data = directions
        value, expected = ours(Z, y), theirs(Z, y)
        torch.testing.assert_close(value, expected)
        gradients = (torch.autograd.grad(each, Z, retain_graph=True) for each in (value, expected))
        torch.testing.assert_close(*gradients)


def literal_triplets(Z, y, mining, margin):
    D = cdist(Z.detach(), Z.detach(), "sqeuclidean")
    found = [(a, p, n) for a, p, n in permutations(range(len(y)), 3) if y[a] == y[p] != y[n]]
    if mining == "hard":
        own = [[triplet for triplet in found if triplet[0] == a] for a in range(len(y))]
        found = [max(ts, key=lambda t: D[t[0], t[1]] - D[t[0], t[2]]) for ts in own if ts]
    lowest = 0 if mining == "semi-hard" else -np.inf
    return [(a, p, n) for a, p, n in found if lowest < D[a, n] - D[a, p] < margin]


def assert_same_value_and_gradient(value, expected, Z):
    expected = expected + 0 * Z.sum()
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(side, Z) for side in (value, expected)))


@given(seeds, st.sampled_from(miners.MINING))
def test_the_triplet_loss_and_its_miner(seed, mining):
    Z, y = batch(seed)
    triplets = literal_triplets(Z, y, mining, 0.2)
    assert sorted(map(tuple, miners.mine_triplets(Z, torch.tensor(y), mining).tolist())) == triplets
    expected = mean([square(Z[a], Z[p]) - square(Z[a], Z[n]) + 0.2 for a, p, n in triplets])
    assert_same_value_and_gradient(
        losses.TripletLoss(mining=mining)(Z, torch.tensor(y)), expected, Z
    )


@pytest.mark.parametrize("mining", miners.MINING)
def test_the_triplet_loss_with_large_classes(mining):
    y = np.repeat([0, 1, 2], [miners.FEW_POSITIVES + 2, 3, 1])
    Z, _ = batch(0, len(y))
    triplets = literal_triplets(Z, y, mining, 0.2)
    expected = mean([square(Z[a], Z[p]) - square(Z[a], Z[n]) + 0.2 for a, p, n in triplets])
    assert_same_value_and_gradient(
        losses.TripletLoss(mining=mining)(Z, torch.tensor(y)), expected, Z
    )


def pooled(rows):
    return ([pair for row in rows for pair in row[kind]] for kind in (0, 1))


def triplet(rows):
    excesses = [square(*p) - square(*n) + 0.2 for row in rows for p, n in product(*row)]
    return mean([excess for excess in excesses if excess > 0])


def contrastive(rows):
    similar, dissimilar = pooled(rows)
    shortfalls = [1 - (u - v).norm() for u, v in dissimilar]
    return mean([square(*pair) for pair in similar]) + mean([s**2 for s in shortfalls if s > 0])


def by_cosine(rows):
    similar, dissimilar = ([cosine(*pair) for pair in kind] for kind in pooled(rows))
    return mean([1 - c for c in similar]) + mean([c - 0.7 for c in dissimilar if c > 0.7])


def multi_similarity(rows):
    def soft(pairs, slope):
        total = sum((torch.exp(slope * (cosine(*pair) - 0.5)) for pair in pairs), torch.zeros(()))
        return torch.log(1 + total) / abs(slope)

    return mean([soft(similar, -2) + soft(dissimilar, 40) for similar, dissimilar in rows])


def supcon(rows):
    terms = []
    for similar, dissimilar in rows:
        own = [torch.exp((cosine(*pair) - 0.05) / 0.1) for pair in similar]
        total = sum(own) + sum(torch.exp(cosine(*pair) / 0.1) for pair in dissimilar)
        terms += [mean([-torch.log(share / total) for share in own])] if own else []
    return mean(terms)


def with_head(kind):
    head = losses.VerificationLoss(4, kind).double()
    head.weight.data += torch.arange(4)

    def chance(u, v):
        features = (u - v).abs() if kind == "logistic" else (u - v) ** 2 / (u + v)
        return torch.sigmoid((head.weight * features).sum() + head.bias)

    def literal(rows):
        similar, dissimilar = ([chance(*pair) for pair in kind] for kind in pooled(rows))
        return (mean([-p.log() for p in similar]) + mean([-(1 - p).log() for p in dissimilar])) / 2

    return head, literal


LOSSES = {
    "triplet": (losses.TripletLoss(mining="all"), triplet),
    "contrastive": (losses.ContrastiveLoss(), contrastive),
    "cosine": (losses.CosineLoss(0.7), by_cosine),
    "multi_similarity": (losses.MultiSimilarityLoss(0.5, 2, 40), multi_similarity),
    "supcon": (losses.SupConLoss(0.05, 0.1), supcon),
    "logistic": with_head("logistic"),
    "chi2": with_head("chi2"),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("seed", range(2))
def test_each_loss_on_labels_pairs_and_triplets(name, seed):
    (loss, literal), (Z, y) = LOSSES[name], batch(seed, 18)
    rows = [
        [[(Z[a], Z[b]) for b in range(18) if b != a and (y[a] == y[b]) == same] for same in (1, 0)]
        for a in range(18)
    ]
    assert_same_value_and_gradient(loss(Z, torch.tensor(y)), literal(rows), Z)
    pairs = [(Z[i], Z[i + 9]) for i in range(9)]
    value = loss.on_pairs(Z[:9], Z[9:], torch.arange(9) < 4)
    assert_same_value_and_gradient(value, literal([(pairs[:4], pairs[4:])]), Z)
    rows = [([(Z[i], Z[i + 6])], [(Z[i], Z[i + 12])]) for i in range(6)]
    assert_same_value_and_gradient(loss.on_triplets(*Z.split(6)), literal(rows), Z)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 0, 0, 0], [0, 1, 2, 3]])
def test_zero_embeddings_and_one_sided_batches_have_finite_gradients(name, labels):
    Z = torch.zeros(4, 4, dtype=torch.float64, requires_grad=True)
    LOSSES[name][0](Z, torch.tensor(labels)).backward()
    assert Z.grad.isfinite().all()


def test_the_classification_head():
    (Z, y), head = batch(0), losses.ClassificationLoss(4, 4).double()
    logits = [torch.stack([16 * cosine(z, w) for w in head.directions]) for z in Z]
    expected = mean(
        [row.exp().sum().log() - row[label] for row, label in zip(logits, y, strict=True)]
    )
    assert_same_value_and_gradient(head(Z, torch.tensor(y)), expected, Z)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_triplet_batch_takes_under_100_mb():
    printed = run_python("""
        import re, torch
        from metriclearn.deep.losses import TripletLoss

        def step(n_rows, mining):
            embeddings = torch.randn(n_rows, 128, requires_grad=True)
            TripletLoss(mining=mining)(embeddings, torch.arange(n_rows) % 3).backward()
            return int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]) / 1e3

        before = step(12, "all")
        print(max(step(600, mining) for mining in ("all", "semi-hard", "hard")) - before)
    """)
    assert float(printed) < 100


@given(seeds)
def test_closest_dissimilar_rows(seed):
    Z, y = batch(seed, 30)
    distances = np.where(y[:, None] == y, np.inf, cdist(Z.detach(), Z.detach()))
    assert (miners.closest_dissimilar(Z.detach(), y, 3) == distances.argsort()[:, :3]).all()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=60), st.integers(4, 40), seeds)
def test_every_batch_holds_positives_and_negatives(sizes, batch_size, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes) + 1), [2, *sizes]))
    for rows in BalancedBatchSampler(y, batch_size, random_state=seed):
        assert len(set(rows)) == len(rows) <= batch_size
        assert 1 < len(set(y[rows])) < len(rows)


def test_batches_take_hard_negatives_and_both_domains():
    y, domains = np.arange(4000) % 100, np.arange(4000) < 100
    sampler = BalancedBatchSampler(y, 16, domains=domains, random_state=0)
    sampler.hard_negatives = (np.arange(4000)[:, None] + 1) % 4000
    rows = sampler.draw()
    assert rows[4] == rows[0] + 1
    assert set(y[rows[domains[rows]]]) == set(y[rows])


EVERY_LOSS = [
    *(losses.TripletLoss(mining=mining) for mining in miners.MINING),
    *(losses.ContrastiveLoss(), losses.CosineLoss(), losses.MultiSimilarityLoss()),
    *(losses.SupConLoss(), losses.VerificationLoss(4), losses.VerificationLoss(4, "chi2")),
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", [*EVERY_LOSS, losses.ClassificationLoss(4, 4)])
def test_mixed_precision_gives_the_float32_value(loss, dtype):
    Z, y = batch(0, 128)
    Z, y = Z.detach().to(dtype).requires_grad_(), torch.tensor(y)
    calls = [lambda Z: loss(Z, y)]
    if isinstance(loss, losses.Loss):
        calls.append(lambda Z: loss.on_pairs(Z[:64], Z[64:], y[:64] == y[64:]))
        calls.append(lambda Z: loss.on_triplets(*Z[:126].chunk(3)))
    for call in calls:
        with torch.autocast("cpu", dtype):
            found = call(Z)
        torch.testing.assert_close(found, call(Z.float()), rtol=0, atol=0)
        assert torch.autograd.grad(found, Z)[0].isfinite().all()


def test_labels_may_be_strings():
    Z, y = batch(0)
    names = [f"class {label}" for label in y]
    assert all(loss(Z, names) == loss(Z, torch.tensor(y)) for loss in EVERY_LOSS)
    assert torch.equal(miners.mine_triplets(Z, names), miners.mine_triplets(Z, torch.tensor(y)))
    with pytest.raises(ValueError, match="same numbers"):
        losses.ClassificationLoss(4, 4)(Z, names)
