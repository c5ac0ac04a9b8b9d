"""Give the site the pages that are made from files outside `docs/`, and point links at them.

Links are written so that they work in the repository. MkDocs checks them after they are changed here.
"""

import ast
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
COPIED = {"README.md": "about.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
MOVED = COPIED | {"examples": "examples.md"}


def on_files(files, config):
    """Add the copied pages, the examples, and each page of the reference that the navigation lists."""
    pages = {page: (ROOT / source).read_text("utf-8") for source, page in COPIED.items()}
    pages["examples.md"] = examples_page()
    for module in re.findall(r"reference/([\w.]+)\.md", str(config.nav)):
        pages[f"reference/{module}.md"] = f"# `{module}`\n\n::: {module}\n"
    for page, content in pages.items():
        files.append(File.generated(config, page, content=content))
    for path in (ROOT / "examples").glob("*.*"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def examples_page():
    """A link to each notebook, and each script in full."""
    lines = ["# Examples", "", "These notebooks go through an analysis step by step.", ""]
    lines += [f"- [{path.name}](examples/{path.name})" for path in sorted((ROOT / "examples").glob("*.ipynb"))]
    for path in sorted((ROOT / "examples").glob("*.py")):
        source = path.read_text("utf-8")
        docstring = ast.parse(source).body[0]
        code = "\n".join(source.splitlines()[docstring.end_lineno :]).strip()
        lines += ["", f"## {path.name}", "", docstring.value.value, "", "```python", code, "```"]
    return "\n".join(lines)


def on_page_markdown(markdown, page, **_):
    """Turn each link that crosses the edge of `docs/` into one between pages of the site."""
    is_from_the_root = page.file.src_uri in COPIED.values()
    to_the_root = "" if is_from_the_root else "../"
    for source, target in MOVED.items():
        markdown = re.sub(rf"\]\({re.escape(to_the_root + source)}(?=[#)])", f"]({target}", markdown)
    return markdown.replace("](docs/", "](") if is_from_the_root else markdown
