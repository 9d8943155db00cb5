"""The pages that MkDocs makes from the repository: the README, the changelog, the API, and the files linked to."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PACKAGES = ["sb3_arena", "sb3_arena.envs", "sb3_arena.zoo", "sb3_arena.tuning"]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def api_page():
    """Every name that a package's stub makes public."""
    lines = ["# API reference"]
    for package in PACKAGES:
        stub = Path(ROOT, *package.split("."), "__init__.pyi").read_text("utf-8")
        lines.append(f"## {package}")
        lines += [f"::: {package}.{name}" for name in re.findall(r" as (\w+)", stub)]
    return "\n\n".join(lines)


def address(path):
    """Where a file of the repository is in the manual."""
    name = path.resolve().relative_to(ROOT).as_posix()
    return TOP_PAGES.get(name) or (name.removeprefix("docs/") if name.startswith("docs/") else f"source/{name}.md")


def relinked(text, folder):
    return LINK.sub(lambda link: address(folder / link[0]), text)


def on_files(files, config):
    pages, linked = {"api.md": api_page()}, set()
    for page in [*(ROOT / name for name in TOP_PAGES), *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        pages[address(page)] = relinked(text, page.parent)
        linked.update((page.parent / link).resolve() for link in LINK.findall(text))
    for path in linked:
        if address(path).startswith("source/") and path.is_file():
            listing = f"````{path.suffix[1:]}\n{path.read_text('utf-8')}````"
            pages[address(path)] = f"# `{path.relative_to(ROOT).as_posix()}`\n\n{listing}"
    for name, content in pages.items():
        if name in files.src_uris:
            files.get_file_from_path(name).content_string = content
        else:
            files.append(File.generated(config, name, content=content))
    return files
