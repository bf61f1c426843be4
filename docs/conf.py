project = html_title = "metriclearn"
copyright = "the metriclearn authors"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "results"]
html_theme = "furo"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator,Module"}
napoleon_use_ivar = True
napoleon_use_rtype = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "download_all_examples": False,
    "write_computation_times": False,
    "capture_repr": (),
}


def skip_scikit_learn(app, what, name, member, skip, options):
    """Leave out the methods that scikit-learn adds, whose text refers to its own manual."""
    is_added = name.endswith("_request") or str(getattr(member, "__module__", "")).startswith(
        "sklearn"
    )
    return True if is_added else None


def setup(app):
    app.connect("autodoc-skip-member", skip_scikit_learn)
