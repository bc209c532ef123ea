"""Runs every command and snippet of the manual. development.md says how blocks are marked."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual_pages import Page
from manual_reader import Reader, commands_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def _programs_on_the_path(attncheck_program, monkeypatch):
    folders = [str(attncheck_program.parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


def follow(path, slow_blocks=False):
    reader = Reader(ROOT)
    for block in Page(path).blocks():
        if slow_blocks or not block.is_slow:
            reader.follow(block)


@each_page
def test_the_quick_blocks_do_what_the_page_says(path):
    for folder in ("examples", "testdata", "tools"):
        shutil.copytree(ROOT / folder, folder)
    follow(path)


@pytest.mark.peer
@each_page
def test_all_blocks_do_so_in_a_clean_clone(path):
    if not any(block.is_slow for block in Page(path).blocks()):
        pytest.skip("it has only quick blocks")
    subprocess.run(["git", "clone", "--quiet", ROOT, "."], check=True)
    follow(path, slow_blocks=True)


@each_page
def test_even_blocks_that_do_not_run_here_parse_and_name_real_files(path):
    for block in Page(path).blocks():
        if block.language == "python" and "excerpt" not in block.marks:
            ast.parse(block.text, block.place)
        elif block.language in ("sh", "console"):
            script = "\n".join(command for command, _ in commands_in(block))
            subprocess.run(["bash", "-n", "-c", script], check=True)
            for file in re.findall(r"(?<![\w/-])(?:tools|examples|testdata)/[\w./-]+", script):
                assert (ROOT / file).exists(), f"{block.place}: {file}"


@each_page
def test_links_and_anchors_lead_somewhere(path):
    assert Page(path).dead_links() == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in Page(PAGES[0]).local_links()}
    assert set(PAGES[1:]) <= listed


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\nfalse\ntrue\n```", "exited with 1"),
        ("<!-- test: exit 1 -->\n```sh\ntrue\n```", "exited with 0"),
        ("```console\n$ echo 10 cases\n1 cases\n```", "no line"),
        ("```console\n$ echo a; echo b\nb\na\n```", "no line"),
        ("```console\n$ false\n$ true\n```", "exited with 1"),
        ("```python\nprint('pass')\n```\n```text\nfail …\n```", "no line"),
        ("```python\ndef test_it():\n    assert False, 'it ran'\n```", "it ran"),
        ("<!-- test: excerpt README.md -->\n```c\nint absent;\n```", "no line"),
        ("<!-- test: edit page.md -->\n```diff\n-absent\n absent\n```", "does not fit"),
        ("```yaml\na: 1\n```", "nothing tests"),
        ("```text\nan output of nothing\n```", "nothing tests"),
        ("text\n\n    attncheck list", "nothing tests"),
        ("<!-- test: skip -->\n```sh\ntrue\n```", "is no mark"),
        ("<!-- test: peer -->\ntext\n\n```sh\ntrue\n```", "not followed by a block"),
    ],
)
def test_a_wrong_page_fails(page, complaint):
    Path("page.md").write_text(page + "\n")
    with pytest.raises((AssertionError, ValueError), match=complaint):
        follow(Path("page.md"))


def test_dead_links_are_found():
    links = "[a](#the-out-tensor) [b](page.md#the-out-tensor-1) [c](#other) ![d](absent.png)"
    Path("page.md").write_text(f"# The `out` tensor?\n## The out tensor\n{links}\n")
    assert Page(Path("page.md")).dead_links() == ["#other", "absent.png"]
