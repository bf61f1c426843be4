"""The network for formulae and code."""

import ast
import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from metriclearn import CrossDomainSiamese, PairClassifier, PrototypeClassifier, Siamese
from metriclearn.deep._readers.syntax import read_trees
from metriclearn.metrics import precision_at_1

quick = partial(Siamese, max_epochs=1, width=8, n_components=8, random_state=0)
TREES = ["a", ("and", "a", "b"), ("or", ("not", "a"), "b", 1), ("not", ("or", "b", "a"))]
Y = [0, 0, 1, 1]


@pytest.fixture(scope="module")
def model():
    return quick().fit(TREES, Y)


def formula(draw, n_leaves):
    """Return a random boolean expression and its truth table."""
    if n_leaves == 1:
        tree, table = draw.choice([("a", 0xF0), ("b", 0xCC), ("c", 0xAA)])
    else:
        (left, u), (right, v) = formula(draw, cut := n_leaves // 2), formula(draw, n_leaves - cut)
        sign, table = draw.choice([("&", u & v), ("|", u | v), ("^", u ^ v)])
        tree = sign, left, right
    return (("~", tree), table ^ 0xFF) if draw.random() < 0.25 else (tree, table)


def test_equivalent_expressions_of_unseen_classes_are_found():
    draw = random.Random(0)
    tables = pd.Series(dict(formula(draw, draw.randint(3, 5)) for _ in range(2000)).items())
    X, y = tables.str[0], tables.str[1]
    new = y % 5 == 0
    model = quick(width=32, n_components=32, max_epochs=12, learning_rate=0.02).fit(
        X[~new], y[~new]
    )
    assert model.network_type_ == "tree"
    assert precision_at_1(model.transform(X[new]), y[new]) > 0.85


def by_recursion(tower, tree):
    """Embed one tree by the literal recursion."""
    network, states = tower.encoder.body, []

    def state(symbol, children, is_added=False):
        number = tower.reader.open([(symbol,)]).take([0])[0][0, 0]
        vector = (network.vectors(number) + is_added * network.of_added) / 0.3
        if children:
            cut = -(-len(children) // 2)
            left, right = (of_run(symbol, run) for run in (children[:cut], children[cut:]))
            a, b, c, d, bias = network.coefficients(vector).chunk(5)
            mixed = network.unmix((network.mix(torch.cat([left, right])) + bias).relu())
            vector = a + b * left + c * right + d * left * right + mixed
        states.append(vector / (vector.square().mean() + 1e-4).sqrt())
        return states[-1]

    def of_run(symbol, run):
        if len(run) != 1:
            return state(symbol, run, is_added=True) if run else torch.zeros(8)
        return state(run[0][0], run[0][1:]) if isinstance(run[0], tuple) else state(run[0], ())

    both = torch.cat([of_run(None, [tree]), sum(states) / len(states) ** 0.5])
    return functional.normalize(network.output(both), dim=0).detach()


SYMBOLS = st.sampled_from(["a", "not", "or"]) | st.text(max_size=2)
nodes = partial(st.builds, lambda symbol, children: (symbol, *children), SYMBOLS)
SUBTREES = st.recursive(SYMBOLS, lambda inner: nodes(st.lists(inner, max_size=5)), max_leaves=10)


@settings(max_examples=15)
@given(st.lists(nodes(st.lists(SUBTREES, max_size=6)), min_size=1, max_size=3))
def test_a_batch_of_any_trees_is_embedded_as_by_recursion(model, trees):
    expected = [by_recursion(model._towers[0], tree) for tree in trees]
    assert_allclose(model.transform(trees), np.stack(expected), atol=1e-4)


def test_every_notation_gives_the_same_embedding(model):
    code, tree = "f(x, 2) < -y and not z", ["and", ["<", ["f", "x", 2], ["-", "y"]], ["not", "z"]]
    forms = [
        tree,
        code,
        f"  ({code})  # note\n",
        ast.parse(code),
        ast.parse(code, mode="eval").body,
    ]
    for samples in (forms, pd.Series(forms), pd.DataFrame({"code": forms})):
        assert_allclose(model.transform(samples), model.transform([tree] * 5), atol=1e-6)
    assert quick().fit([ast.parse(code), *TREES[1:]], Y).network_type_ == "tree"


def test_code_that_differs_is_read_differently(model):
    programs = [
        *("x[a:]", "x[:a]", "f", "f()", "f(a, b)", "f(b, a)", "f(a, b, c)", "f(f(a, b), c)", "'f'"),
        *("a += 1", "a -= 1", "a < b < c", "a < b > c", "{**a}", "{a: a}", "", "unseen", "other"),
        *("if a:\n b\n c", "if a:\n b\nelse:\n c", "    def f(s):\n        '''\nline'''\n"),
    ]
    assert len(np.unique(model.transform(programs).round(4), axis=0)) == len(programs)


@pytest.mark.parametrize("comment", ["", "# a\n", "\n    # a\n\n"])
@pytest.mark.parametrize("indent", ["", "    ", "\t"])
def test_comments_and_indentation_do_not_matter(comment, indent):
    assert read_trees([f"{comment}{indent}f(a)"]) == [[("f", 1), ("a", 0)]]


def test_code_is_never_run(model, tmp_path):
    model.transform([f"open({str(tmp_path / 'file')!r}, 'w'); '\\d'"])
    assert not list(tmp_path.iterdir())


def chain(depth, tree="a"):
    for _ in range(depth - 1):
        tree = ("not", tree)
    return tree


def cycle():
    (tree := ["f"]).append(tree)
    return tree


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "a +", r"is not valid Python \(invalid syntax\): 'a \+'"),
        (lambda: "a\0", "is not valid Python"),
        (lambda: "-" * 50_000 + "a", "is nested too deeply"),
        (lambda: chain(2001), "is past the limit"),
        (lambda: ("f", *range(20_000)), "is past the limit"),
        (cycle, "is past the limit"),
        (lambda: None, "has a missing value"),
        (lambda: ("f", {"a": 1}), "holds a dict"),
    ],
)
def test_a_bad_tree_is_named(model, make, message):
    with pytest.raises(ValueError, match=f"Row 1 of X {message}"):
        model.transform(["a", make()])


def test_trees_deeper_than_the_recursion_limit_train(tmp_path):
    trees = [chain(1100), *TREES[1:]]
    assert len(read_trees(trees)[0]) == 1100
    assert quick(checkpoint=tmp_path / "state").fit_transform(trees, Y).shape == (4, 8)


def test_syntax_trees_are_told_apart_by_their_contents(tmp_path):
    def parsed(last="b"):
        return [ast.parse(code) for code in ("a", "a + 1", "f(b)", last)]

    model = quick(checkpoint=tmp_path / "state")
    assert_array_equal(model.fit_transform(parsed(), Y), model.fit_transform(parsed(), Y))
    with pytest.raises(ValueError, match="other data"):
        model.fit(parsed("c"), Y)


def test_other_networks_and_other_samples_are_refused(model):
    with pytest.raises(ValueError, match="need network='tree'"):
        quick("sequence").fit(TREES, Y)
    with pytest.raises(ValueError, match="fitted on trees, but X holds rows of numbers"):
        model.transform(np.ones((2, 3)))
    with pytest.raises(ValueError, match="single sample"):
        model.transform(ast.parse("a"))


def test_trees_work_in_the_other_estimators():
    draw = random.Random(0)
    X, y = [formula(draw, 3)[0] for _ in range(40)], np.arange(40) % 4
    classifier = PrototypeClassifier(quick(early_stopping=True), temperature=1).fit(X, y)
    assert classifier.partial_fit([("new", "a")], [9]).predict(["new(a)"]) == [9]
    pairs = list(zip(X[:-1], X[1:][::-1], strict=True))
    assert PairClassifier(quick()).fit(pairs, y[1:] % 2).pair_distances([(X[0], X[0])]) < 1e-6
    towers = CrossDomainSiamese(width=8, max_epochs=1).fit(X, X[::-1])
    assert (towers.network_type_, towers.shared_) == (("tree", "tree"), True)
