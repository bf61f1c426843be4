"""Every public class, method and function has a complete numpydoc docstring."""

import inspect
import pkgutil
from importlib import import_module

import pytest
from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate
from sklearn.base import BaseEstimator

import metriclearn
from metriclearn.base import MetricLearner

SKIPPED_CHECKS = {
    "GL01",  # the summary starts below the opening quotes
    "SS05",  # the summary starts with an infinitive
    "SS06",  # the summary fits on one line
    "ES01",  # there is an extended summary
    "SA01",  # there is a See Also section
    "RT02",  # a single returned value has no name
    "EX01",  # there is an example, which is required below of classes only
}


def is_ours(member):
    return str(getattr(member, "__module__", "")).startswith("metriclearn")


def exported(module):
    """Yield the path and value of each class and function that a module makes public."""
    defined_here = [
        name
        for name, member in vars(module).items()
        if getattr(member, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    for name in getattr(module, "__all__", defined_here):
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from exported(member)
        elif callable(member) and is_ours(member):
            yield f"{module.__name__}.{name}", member


def methods(path, owner):
    for name, member in inspect.getmembers(owner, inspect.isroutine):
        # An override without a docstring shows that of its base class.
        inherits_docstring = not member.__doc__ and inspect.getdoc(member)
        if is_ours(member) and not name.startswith("_") and not inherits_docstring:
            yield f"{path}.{name}", inspect.unwrap(getattr(member, "__func__", member))


def public_api():
    """Map each public object to its first path, starting from every package with an __all__."""
    found = pkgutil.walk_packages(metriclearn.__path__, "metriclearn.")
    names = [entry.name for entry in found if entry.ispkg and "._" not in entry.name]
    paths = {}
    for package in [metriclearn, *map(import_module, names)]:
        for path, member in exported(package) if hasattr(package, "__all__") else ():
            paths.setdefault(member, path)
            for method_path, method in methods(path, member) if inspect.isclass(member) else ():
                paths.setdefault(method, method_path)
    return paths


def required_sections(member):
    if not inspect.isclass(member):
        return []
    sections = ["Examples"]
    if issubclass(member, BaseEstimator) and hasattr(member, "fit"):
        sections.append("Attributes")
    if issubclass(member, MetricLearner):
        sections.append("References")
    return sections


def faults(member, path):
    errors = validate(path)["errors"]
    has_foreign_signature = inspect.isclass(member) and not is_ours(member.__init__)
    skipped = SKIPPED_CHECKS | ({"PR01"} if has_foreign_signature else set())
    found = [f"{code} {text}" for code, text in errors if code not in skipped]
    sections = NumpyDocString(inspect.cleandoc(member.__doc__ or ""))
    return found + [
        f"No {name} section" for name in required_sections(member) if not sections[name]
    ]


@pytest.fixture(scope="module")
def api():
    return public_api()


def test_the_search_finds_lazy_nested_and_inherited_names(api):
    assert {
        "metriclearn.LMNN",
        "metriclearn.compat.ITML.calibrate_threshold",
        "metriclearn.deep.Siamese",
        "metriclearn.deep.losses.TripletLoss",
        "metriclearn.metrics.map_at_r",
        "metriclearn.plot.MatrixDisplay.from_estimator",
    } <= set(api.values())
    assert MetricLearner.paired_distances in api


def test_every_public_name_passes_numpydoc(api):
    report = [f"{path}: {fault}" for member, path in api.items() for fault in faults(member, path)]
    if report:
        pytest.fail("\n".join(report), pytrace=False)
