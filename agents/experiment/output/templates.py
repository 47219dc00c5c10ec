"""Filling in a page's template, which escapes all text."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def fill(template: str, **values: object) -> str:
    """The page for `template`, a path within bed_agents/experiment/. It may extend "output/base.html.jinja"."""
    loader = FileSystemLoader(Path(__file__).parents[1])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(template).render(values)
