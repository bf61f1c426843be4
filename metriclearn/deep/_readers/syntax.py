"""This module lists the symbols of nested tuples, of ``ast`` nodes and of Python, which it parses.

All three share one notation, so "a and not b" is ``("and", "a", ("not", "b"))``.
"""

import ast
import warnings
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from metriclearn._validation import is_missing

MAX_NODES, MAX_DEPTH, MAX_CHARACTERS = 20_000, 2_000, 1_000_000
# The symbol of each node and its number of children, parents first.
Preorder = list[tuple[str, int]]

_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.UAdd: "+", ast.Sub: "-", ast.USub: "-", ast.Mult: "*", ast.MatMult: "@"},
    **{ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**", ast.Invert: "~"},
    **{ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
    **{ast.And: "and", ast.Or: "or", ast.Not: "not"},
}
# These fields of a node do not change what the code means.
_IGNORED = ("ctx", "kind", "type_comment", "type_ignores")


def _parse(code: str) -> ast.AST:
    if len(code) > MAX_CHARACTERS:
        raise ValueError(f"has over {MAX_CHARACTERS:,} characters, which is the limit")
    statements = (line for line in code.split("\n") if line.lstrip()[:1] not in ("", "#"))
    try:
        with warnings.catch_warnings(action="ignore"):  # of the code's style
            if not next(statements, "").startswith((" ", "\t")):
                return ast.parse(code)
            # A method's source is indented, though the lines of its strings need not be.
            block: Any = ast.parse(f"if 1:\n{code}").body
            return ast.Module([*block[0].body, *block[1:]], [])
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(f"is not valid Python ({cause}): {code!r:.80}") from error
    except (RecursionError, MemoryError) as error:
        raise ValueError("is nested too deeply for Python's parser") from error


def _split_syntax(node: ast.AST) -> tuple[str, Sequence[Any]]:
    match node:
        case ast.Module(body=[inner]) | ast.Expression(body=inner) | ast.Expr(value=inner):
            return _split_syntax(inner)
        case ast.Name(id=name):
            return name, ()
        case ast.Constant(value=value):
            return repr(value), ()
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return _OPERATORS[type(operator)], (left, right)
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)], (operand,)
        case ast.BoolOp(op=connective, values=values):
            return _OPERATORS[type(connective)], values
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]):
            return name, arguments
    fields = {
        name: value
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED and value not in (None, [])
    }
    children: list[Any] = []
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        items = ["None" if item is None else item for item in items]
        children += items if len(items) == 1 or len(fields) == 1 else [(f"[{name}]", *items)]
    # The names of the fields tell x[a:] from x[:a].
    return _OPERATORS.get(type(node), f"{type(node).__name__}({' '.join(fields)})"), children


def _split(node: Any) -> tuple[str, Sequence[Any]]:
    """Return a node's symbol and its children."""
    if isinstance(node, ast.AST):
        return _split_syntax(node)
    if isinstance(node, np.ndarray):
        node = node.tolist()
    if isinstance(node, tuple | list):
        has_symbol = len(node) > 0 and isinstance(node[0], str | Number)
        return (str(node[0]), node[1:]) if has_symbol else ("()", node)
    if is_missing(node):
        raise ValueError("has a missing value")
    if not isinstance(node, str | Number | np.bool_):
        raise ValueError(f"holds a {type(node).__name__}, and not a tuple, a string or a number")
    return str(node), ()


def _preorder(tree: Any) -> Preorder:
    nodes: Preorder = []
    waiting = [(_parse(tree) if isinstance(tree, str) else tree, 1)]
    while waiting:
        node, depth = waiting.pop()
        symbol, children = _split(node)
        nodes.append((symbol, len(children)))
        if len(nodes) + len(waiting) + len(children) > MAX_NODES or depth > MAX_DEPTH:
            raise ValueError(
                f"is past the limit of {MAX_NODES:,} nodes and {MAX_DEPTH:,} levels. Cut it into "
                "parts, such as functions"
            )
        waiting += [(child, depth + 1) for child in reversed(children)]
    return nodes


def read_trees(samples: Any) -> list[Preorder]:
    if hasattr(samples, "columns") or hasattr(samples, "tocsr"):
        raise ValueError("X is a table, but the network reads trees. Pass one column of them.")
    trees = []
    for row, sample in enumerate(samples):
        try:
            trees.append(_preorder(sample))
        except ValueError as error:
            raise ValueError(f"Row {row} of X {error}.") from error
    return trees
