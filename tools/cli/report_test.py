"""Saved reports: their schema, their views, merging and comparing."""

import json
import shlex
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "reports" / "report.schema.json").read_text())
CASE = ROOT / "testdata" / "vectors" / "softmax-bottom-right.safetensors"
SMALL = ["--variant", "softmax", "--dtype", "bf16", "--cases", "30"]
PASSING = ["check", "--impl", "eigen", *SMALL]
FAILING = ["check", "--impl", "always-top-left", *SMALL]
VIEWS = ["--junit", "r.xml", "--markdown", "r.md", "--html", "r.html"]
HOSTILE = (
    '</pre></code><script>alert(1)</script><img src=x onerror="a"> ]]> &amp; `code` **bold** '
    "[link](http://a.invalid) www.a.invalid @someone | cell\n\n# heading\n\x1b[2J\x00\ufffe"
)


def closed(schema):
    """The schema, refusing keys that it does not describe."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return {**inner, "additionalProperties": False} if "required" in schema else inner


def load(path):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    report = json.loads(path.read_text(), parse_constant=refuse)
    jsonschema.Draft202012Validator(closed(SCHEMA)).validate(report)
    return report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_the_program_prints_the_published_schema(attncheck_cli):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert json.loads(attncheck_cli("report", "--schema").stdout) == SCHEMA


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (PASSING, 0),
        (FAILING, 1),
        (["check", "--impl", "always-top-left", "--variant", "rope", "--cases", "2"], 2),
        (["compare", CASE, "--impl", "loop", "--impl", "eigen"], 0),
        (["compare", CASE, "--impl", "always-top-left", "--impl", "empty-row-nan"], 1),
        (["replay", CASE, "--impl", "always-top-left"], 1),
        (["selftest", "--impl", "always-top-left", "--impl", "plain", *SMALL], 0),
        (["bench", CASE, "--impl", "loop", "--repeats", "2"], 0),
        (["golden", "verify", "suite"], 0),
        (["golden", "verify", "suite", "--impl", "rope-offset-ignored"], 1),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else None,
)
def test_every_command_gives_a_valid_report_and_views(attncheck_cli, tmp_path, arguments, status):
    attncheck_cli("golden", "generate", "suite", "--variant", "rope", "--dtype", "f32")
    assert attncheck_cli(*arguments, "--report", "r.json", *VIEWS).returncode == status
    report = load(tmp_path / "r.json")
    assert report["verdict"] == ["pass", "fail", "inconclusive"][status]
    assert report["command"].split()[0] == arguments[0]
    assert all(report[key] for key in ("version", "cpu", "contracts"))
    assert report["oracles"] or status == 2

    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert int(suite.get("tests")) == len(suite.findall("testcase")) > 0
    assert (int(suite.get("failures")) > 0) == (status == 1)
    assert (int(suite.get("errors")) > 0) == (status == 2)
    assert report["verdict"].upper() in (tmp_path / "r.md").read_text().splitlines()[0]

    # A saved report loses nothing that a view needs.
    written = {name: (tmp_path / name).read_text() for name in VIEWS[1::2]}
    assert attncheck_cli("report", "r.json", "--report", "again.json", *VIEWS).returncode == status
    assert load(tmp_path / "again.json") == report
    assert {name: (tmp_path / name).read_text() for name in written} == written


def run_shards(attncheck_cli, arguments, count):
    files = [f"shard{i}.json" for i in range(1, count + 1)]
    for i, file in enumerate(files, 1):
        attncheck_cli(*arguments, "--shard", f"{i}/{count}", "--report", file)
    return files


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["check", "--impl", "loop", "--impl", "simd", "--dtype", "f16", "--cases", "6"], 0),
        (["check", "--impl", "loop", "--variant", "rope", "--dtype", "f16", "--cases", "2"], 0),
        ([*FAILING, "--impl", "empty-row-nan", "--dtype", "f32"], 1),
    ],
)
def test_four_merged_shards_equal_one_run(attncheck_cli, tmp_path, arguments, status):
    files = run_shards(attncheck_cli, arguments, 4)
    assert attncheck_cli(*arguments, "--report", "whole.json").returncode == status
    assert attncheck_cli("report", *files[::-1], "--report", "merged.json").returncode == status
    whole, merged = load(tmp_path / "whole.json"), load(tmp_path / "merged.json")
    for report in (whole, merged):
        del report["seconds"], report["arguments"]
    assert merged == whole


def test_a_missing_or_repeated_shard_is_no_pass(attncheck_cli):
    first, second, third = run_shards(attncheck_cli, PASSING, 3)
    for files, cause in [
        ([first], "missing shards: 2/3, 3/3"),
        ([first, third], "missing shard: 2/3"),
        ([first, second, second, third], "shard 2/3 is repeated"),
    ]:
        result = attncheck_cli("report", *files, "--report", "merged.json")
        assert result.returncode == 2
        assert cause in result.stdout
        assert attncheck_cli("report", "merged.json").returncode == 2


@pytest.mark.parametrize(
    "option", [["--seed", "1"], ["--precision", "eager"], ["--dim", "D=8"], ["--impl", "eigen"]]
)
def test_shards_of_different_runs_are_refused(attncheck_cli, option):
    attncheck_cli(*PASSING, "--shard", "1/2", "--report", "a.json")
    attncheck_cli(*PASSING, "--shard", "2/2", "--report", "b.json", *option)
    result = attncheck_cli("report", "a.json", "b.json")
    assert result.returncode == 2
    assert f"differ in {option[0]}" in result.stderr


def test_a_baseline_shows_what_got_worse(attncheck_cli, tmp_path):
    def changes(now, before):
        attncheck_cli("report", now, "--baseline", before, "--report", "changes.json")
        return load(tmp_path / "changes.json")["baseline"]["changes"]

    attncheck_cli(*PASSING, "--report", "good.json")
    attncheck_cli(*FAILING, "--report", "bad.json")
    assert changes("good.json", "good.json") == []
    worse = [change["subject"] for change in changes("bad.json", "good.json") if change["worse"]]
    assert {"verdict", "softmax · agreement · always-top-left · bf16"} <= set(worse)
    assert not changes("good.json", "bad.json")[0]["worse"]

    # Still a pass, but nearer to its budget.
    report = load(tmp_path / "good.json")
    for cell in report["gate"]["cells"]:
        cell["worst_share"] /= 10
    (tmp_path / "better.json").write_text(json.dumps(report))
    nearer = changes("good.json", "better.json")
    assert {(c["worse"], c["subject"].split(": ")[1]) for c in nearer} == {(True, "error/budget")}


def test_figures_against_different_contracts_are_not_compared(attncheck_cli, tmp_path):
    attncheck_cli("compare", CASE, "--impl", "simd", "--dtype", "bf16", "--report", "now.json")
    report = load(tmp_path / "now.json")
    (result,) = report["comparisons"][0]["results"]
    for output in result["outputs"]:
        output["worst_share"] /= 10

    def changes():
        (tmp_path / "before.json").write_text(json.dumps(report))
        attncheck_cli("report", "now.json", "--baseline", "before.json", "--report", "both.json")
        return load(tmp_path / "both.json")["baseline"]["changes"]

    assert changes()
    result["scored_under"] = "strict"
    assert not changes()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "invalid JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "found 2"),
        (lambda text: text.replace('"cells"', '"sells"'), "/gate/cells"),
        (lambda text: "[]", "expected an object"),
    ],
)
def test_a_damaged_report_is_named(attncheck_cli, tmp_path, damage, cause):
    attncheck_cli(*PASSING, "--report", "r.json")
    (tmp_path / "r.json").write_text(damage((tmp_path / "r.json").read_text()))
    result = attncheck_cli("report", "r.json")
    assert result.returncode == 2
    assert "r.json" in result.stderr
    assert cause in result.stderr


def with_hostile_text(value, key=None):
    if isinstance(value, dict):
        return {name: with_hostile_text(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_hostile_text(item, key) for item in value]
    is_free_text = isinstance(value, str) and value not in ("nan", "inf", "-inf")
    return value + HOSTILE if is_free_text and key not in ("verdict", "outcome", "kind") else value


@pytest.mark.parametrize("arguments", [FAILING, ["compare", CASE, "--impl", "always-top-left"]])
def test_users_text_stays_text_in_every_view(attncheck_cli, tmp_path, arguments):
    def pages():
        markdown = MarkdownIt("commonmark").enable("table").render((tmp_path / "r.md").read_text())
        return Page((tmp_path / "r.html").read_text()), Page(markdown)

    attncheck_cli(*arguments, "--report", "r.json", *VIEWS)
    plain = pages()
    (tmp_path / "r.json").write_text(json.dumps(with_hostile_text(load(tmp_path / "r.json"))))
    result = attncheck_cli("report", "r.json", *VIEWS)
    assert result.returncode == 1
    assert "\x1b" not in result.stdout
    assert "\n# heading" not in result.stdout
    assert "<script>" in ElementTree.parse(tmp_path / "r.xml").find(".//failure").text
    for before, page in zip(plain, pages(), strict=True):
        assert set(page.tags) <= {*before.tags, "code"}
        assert dict(page.attributes).keys() <= dict(before.attributes).keys()
        assert page.tags.count("h1") == before.tags.count("h1")
        assert HOSTILE.split("\n")[0] in page.text


def test_the_replay_command_survives_a_shell(attncheck_cli, attncheck_program, tmp_path):
    attncheck_cli(*FAILING, "--failures", "it's $(touch oops) `touch oops`", "--report", "r.json")
    replay = load(tmp_path / "r.json")["gate"]["failures"][0]["replay"]
    command = replay.replace("attncheck", shlex.quote(str(attncheck_program)), 1)
    assert subprocess.run(command, shell=True, cwd=tmp_path, check=False).returncode == 1
    assert not (tmp_path / "oops").exists()


def test_replaying_a_comparison_leaves_its_report(attncheck_cli, tmp_path):
    attncheck_cli("compare", CASE, "--impl", "always-top-left", "--report=r.json", *VIEWS)
    written = {path: path.read_bytes() for path in tmp_path.iterdir()}
    details = ElementTree.parse(tmp_path / "r.xml").find(".//failure").text
    assert attncheck_cli(*shlex.split(details.split("replay: attncheck")[1])).returncode == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == written


def test_the_page_is_self_contained_and_in_order(attncheck_cli, tmp_path):
    attncheck_cli(*FAILING, "--html", "r.html")
    page = Page((tmp_path / "r.html").read_text())
    ids = [value for name, value in page.attributes if name == "id"]
    assert ids[:5] == ["verdict", "grid", "distribution", "failures", "incident0"]
    links = {value for name, value in page.attributes if name in ("href", "src")}
    assert links <= {f"#{target}" for target in ids}
    for text in ("Expected attention", "Observed attention", "Error in out", "attncheck replay"):
        assert text in page.text


# Loads the page in a frame of a given width, and writes down where the browser put its parts.
MEASURE = """<iframe src="r.html" width="%d" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, box = (part) => page.querySelector(part).getBoundingClientRect();
  document.querySelector("pre").textContent = JSON.stringify({
    verdict: box("h1").bottom,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cell: box("#failures rect").width,
    colours: new Set([...page.querySelectorAll("#failures rect")].map(
      (cell) => frames[0].getComputedStyle(cell).fill)).size,
  });
};</script>"""


@pytest.mark.peer
@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_in_a_browser(attncheck_cli, tmp_path, width):
    browser = shutil.which("chromium")
    if browser is None:
        pytest.skip("needs chromium")
    attncheck_cli(*FAILING, "--html", "r.html")
    (tmp_path / "frame.html").write_text(MEASURE % width)
    options = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    options += ["--disable-background-networking", f"--user-data-dir={tmp_path}/profile"]
    command = [browser, *options, (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    layout = json.loads(dom.split("<pre>")[1].split("</pre>")[0])
    assert 0 < layout["verdict"] < 100
    assert layout["overflow"] == 0
    assert layout["cell"] >= 4
    assert layout["colours"] >= 3
