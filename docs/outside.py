"""MkDocs hooks that bring into the site what lies outside docs/: the README as its first page, and linked files."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

DOCS = Path(__file__).parent
_LINK = re.compile(r"\]\(([^)#:]+)")


def _outside(page: Path, target: str) -> str | None:
    """The path from the repository's root, if a link leaves docs/."""
    path = (page.parent / target).resolve()
    return None if path.is_relative_to(DOCS) else path.relative_to(DOCS.parent).as_posix()


def on_files(files: Files, config: Any) -> Files:
    """Add the README and every linked file."""
    readme = DOCS.parent / "README.md"
    linked = {
        _outside(page, target) for page in [readme, *DOCS.rglob("*.md")] for target in _LINK.findall(page.read_text())
    }
    for path in filter(None, linked):
        files.append(File.generated(config, path, abs_src_path=str(DOCS.parent / path)))
    files.append(File.generated(config, "index.md", content=readme.read_text().replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point links that leave docs/ at the copies, which lie one level less far up."""
    source = DOCS / page.file.src_uri
    return _LINK.sub(lambda link: link[0].replace("../", "", 1) if _outside(source, link[1]) else link[0], markdown)
