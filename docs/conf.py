project = html_title = "metriclearn"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "results"]
html_theme = "furo"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator,Module"}
napoleon_use_ivar = True
napoleon_use_rtype = False


def skip_scikit_learn(app, what, name, member, skip, options):
    """The text of the methods that scikit-learn adds refers to its own manual."""
    is_added = name.endswith("_request") or str(getattr(member, "__module__", "")).startswith(
        "sklearn"
    )
    return True if is_added else None


def setup(app):
    app.connect("autodoc-skip-member", skip_scikit_learn)
