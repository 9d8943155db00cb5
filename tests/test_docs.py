"""The examples in the docs run, their links lead somewhere, and public names document their arguments."""

import inspect
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from sb3_arena.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The commands on other pages train for minutes, or need a Unity build.
GUIDES = {"tutorial.md", "own-env.md", "multi-agent.md"}
PACKAGES = [import_module(f"sb3_arena{name}") for name in ("", ".envs", ".zoo", ".tuning")]


def examples(page):
    """Blocks fenced as `py` are left out: they take minutes, or need a Unity build or a cluster."""
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if language == "python" or page.name in GUIDES]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in examples(page):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            for command in re.findall(r"^sb3-arena (.*)", code, re.MULTILINE):
                assert main(shlex.split(command)) == 0, command


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


PUBLIC = {getattr(package, name) for package in PACKAGES for name in package.__all__}
PUBLIC |= {policy for each in PUBLIC for policy in getattr(each, "policy_aliases", {}).values()}


@pytest.mark.parametrize("public", sorted(PUBLIC, key=repr), ids=lambda public: public.__qualname__)
def test_every_argument_is_documented(public):
    owners = [base for base in getattr(public, "__mro__", [public]) if base.__module__.startswith("sb3_arena")]
    documented = re.findall(r":param (\w+):", "".join(owner.__doc__ or "" for owner in owners))
    arguments = inspect.signature(public).parameters.keys() - {"args", "kwargs"}
    assert {name for name in arguments if not name.startswith("_")} <= set(documented)
