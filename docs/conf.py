"""Sphinx's settings for `make docs`."""

from keepbit import __version__

project = "keepbit"
html_title = f"keepbit {__version__}"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"  # docstrings put code in single backquotes
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the docstrings say what each argument takes
add_module_names = False
