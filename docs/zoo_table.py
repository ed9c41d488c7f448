"""An MkDocs hook that generates the zoo's table from the cards."""

from surgseg.zoo import format_table

PLACEHOLDER = "<!-- zoo table -->"


def on_page_markdown(markdown, **_):
    """Return the page with the table in place of its placeholder."""
    return markdown.replace(PLACEHOLDER, format_table()) if PLACEHOLDER in markdown else markdown
