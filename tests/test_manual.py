"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import long_but

from shardplan.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def follow(page):
    """Saves each block that opens with a file's name, and runs each line of a shell block."""
    commands = 0
    for language, text in BLOCK.findall((ROOT / "docs" / f"{page}.md").read_text()):
        if name := re.match(r"# (\S+\.(?:toml|py))\n", text):
            Path(name[1]).write_text(text)
        for line in text.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "shardplan":
                assert main(arguments) == 0, line
            else:
                subprocess.run(line, shell=True, check=True)
            commands += 1
    assert commands


@pytest.fixture(scope="module")
def after_tutorial(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        for role in ("AUTHOR", "COMMITTER"):
            patch.setenv(f"GIT_{role}_NAME", "test")
            patch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        shutil.copytree(ROOT / "examples", "examples")
        follow("tutorial")
        yield


def test_the_tutorial_trains_and_exports_a_model(after_tutorial):
    import torch
    from transformers import AutoModelForCausalLM

    tokens = torch.arange(32)[None]
    assert AutoModelForCausalLM.from_pretrained("exported")(tokens, labels=tokens).loss < 5


GUIDES = "planning", "ci", "other-trainers", "checkpoints", "launching", "trainers"


@pytest.mark.parametrize("page", long_but(["ci", "other-trainers", "checkpoints"], GUIDES))
def test_a_guides_commands_run(after_tutorial, page):
    follow(page)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_internals_page_names_every_module_of_the_search_and_the_runtime():
    page = (ROOT / "docs/internals.md").read_text()
    for package in ("search", "runtime", "runtime/execution"):
        for path in (ROOT / "src/shardplan" / package).glob("[a-z]*"):
            assert f"`{path.name}{'/' if path.is_dir() else ''}`" in page
