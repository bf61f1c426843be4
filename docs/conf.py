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


def skip_metadata_routing(app, what, name, member, skip, options):
    """scikit-learn adds these methods, and their text refers to its own manual."""
    return True if name.endswith("_request") or name == "get_metadata_routing" else None


def setup(app):
    app.connect("autodoc-skip-member", skip_metadata_routing)
