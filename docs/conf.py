"""`make docs` builds the manual with these settings. It takes a broken link for an error."""

project = "fx_samepad"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
