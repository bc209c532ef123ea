"""A page of the manual, read as its code blocks, links and anchors."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

# docs/development.md says what each means.
MARKS = {"checkout", "edit", "excerpt", "exit", "file", "peer", "prose", "skip"}
MARKS_WITH_A_VALUE = {"edit", "excerpt", "exit", "file", "skip"}
MARKS_FOR_ANY_LANGUAGE = {"edit", "excerpt", "file", "prose", "skip"}
RUNNABLE = {"sh", "console", "python"}


@dataclass
class Block:
    place: str
    language: str
    text: str
    marks: dict[str, str]
    shown: list[str] = field(default_factory=list)  # the `text` block after it

    @property
    def is_slow(self) -> bool:
        return "peer" in self.marks or "checkout" in self.marks

    @property
    def is_code(self) -> bool:
        return self.language in RUNNABLE and not self.marks.keys() & MARKS_FOR_ANY_LANGUAGE


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())

    def blocks(self) -> list[Block]:
        """Raises ValueError for a block that nothing would test."""
        blocks: list[Block] = []
        marks: dict[str, str] = {}
        for token in self._tokens:
            place = f"{self.path.name}:{token.map[0] + 1 if token.map else '?'}"
            if token.type not in ("fence", "code_block"):
                if marks:
                    raise ValueError(f"{place}: the mark above is not followed by a block")
                marks = _marks_in(token, place)
                continue
            block = Block(place, token.info.strip(), token.content, marks)
            if block.language == "text" and not marks and blocks and _takes_output(blocks[-1]):
                blocks[-1].shown = block.text.splitlines()
            elif block.is_code or marks.keys() & MARKS_FOR_ANY_LANGUAGE:
                blocks.append(block)
            else:
                raise ValueError(f"{place}: nothing tests this block. See docs/development.md")
            marks = {}
        return blocks

    def anchors(self) -> set[str]:
        """As GitHub makes them."""
        anchors: set[str] = set()
        for opening, title in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                words = "".join(part.content for part in title.children or [])
                anchor = name = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
                repeats = 0
                while anchor in anchors:
                    repeats += 1
                    anchor = f"{name}-{repeats}"
                anchors.add(anchor)
        return anchors

    def local_links(self) -> list[str]:
        parts = [part for token in self._tokens for part in token.children or []]
        targets = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
        return [str(target) for target in targets if target and "://" not in str(target)]

    def dead_links(self) -> list[str]:
        return [link for link in self.local_links() if not self._leads_somewhere(link)]

    def _leads_somewhere(self, link: str) -> bool:
        file, _, anchor = link.partition("#")
        target = self.path.parent / file if file else self.path
        return target.exists() and (not anchor or anchor in Page(target).anchors())


def _takes_output(block: Block) -> bool:
    runs_as_a_whole = block.language in ("sh", "python") and (
        block.is_code or "skip" in block.marks
    )
    return runs_as_a_whole and not block.shown


def _marks_in(token: Token, place: str) -> dict[str, str]:
    comment = re.fullmatch(r"<!-- test: (.*) -->\s*", token.content)
    if token.type != "html_block" or not comment:
        return {}
    marks = {}
    for mark in comment[1].split(";"):
        name, _, value = mark.strip().partition(" ")
        if name not in MARKS or bool(value) != (name in MARKS_WITH_A_VALUE):
            raise ValueError(f"{place}: '{mark}' is no mark. See docs/development.md")
        marks[name] = value
    return marks
