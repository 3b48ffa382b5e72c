"""Gives the site a page for each file outside docs/ that the manual links to, such as an example.

So the same links work in the repository and on the site, and the build checks them all.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
DOCS, OUTSIDE = "docs/", "repository/"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#]+")
LANGUAGES = {".py": "python", ".yaml": "yaml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    unread = list(files.documentation_pages())
    while unread:
        page = unread.pop()
        for link in LINK.findall(page.content_string):
            path = _target(page, link)
            if (ROOT / path).is_file() and _uri(path) not in files.src_uris:
                shown = File.generated(
                    config, _uri(path), content=_markdown(path), inclusion=InclusionLevel.NOT_IN_NAV
                )
                files.append(shown)
                unread.append(shown)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def on_the_site(link: re.Match[str]) -> str:
        path = _target(page.file, link[0])
        if not (ROOT / path).is_file():
            return link[0]  # MkDocs reports it as it was written.
        return posixpath.relpath(_uri(path), posixpath.dirname(page.file.src_uri) or ".")

    return LINK.sub(on_the_site, markdown)


def _target(page: File, link: str) -> str:
    """Return where a link leads, as a path in the repository."""
    uri = page.src_uri
    source = uri.removeprefix(OUTSIDE) if uri.startswith(OUTSIDE) else DOCS + uri
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _uri(path: str) -> str:
    """Return the name on the site of a path in the repository."""
    if path.startswith(DOCS):
        return path.removeprefix(DOCS)
    return f"{OUTSIDE}{path.removesuffix('.md')}.md"


def _markdown(path: str) -> str:
    text, suffix = (ROOT / path).read_text(encoding="utf-8"), Path(path).suffix
    if suffix == ".md":
        return text
    return f"# `{path}`\n\n````{LANGUAGES.get(suffix, 'text')}\n{text}````\n"
