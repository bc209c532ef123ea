"""Files of format 1 open in every release. Never regenerate the samples: mend the reader."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "testdata" / "format-1"
RIGHT = ["--impl", "loop"]
WRONG = ["--impl", "always-top-left"]
STATUSES = {"pass": 0, "fail": 1, "inconclusive": 2}
REPORTS = ["baseline", "bench", "check", "compare", "golden", "selftest", "shard1", "shard2"]


@pytest.mark.parametrize(
    "command",
    [
        ["compare", SAMPLES / "case.safetensors"],
        ["replay", SAMPLES / "counterexample-agreement.safetensors"],
        ["replay", SAMPLES / "counterexample-state-carry.safetensors"],
        ["compare", SAMPLES / "golden" / "softmax-bottom-right-bf16.safetensors"],
        ["golden", "verify", SAMPLES / "golden"],
    ],
)
def test_a_stored_case_still_tells_right_from_wrong(attncheck_cli, command):
    assert attncheck_cli(*command, *RIGHT).returncode == 0
    assert attncheck_cli(*command, *WRONG).returncode == 1


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        ("reference", 0),
        ("autograd-plain", 0),
        ("backward-plain", 0),
        ("scale-one-percent-off", 1),
        ("rmsnorm-backward-root-constant", 1),
    ],
)
def test_a_suite_of_every_variant_is_judged_by_its_stored_budgets(attncheck_cli, kernel, status):
    result = attncheck_cli("golden", "verify", SAMPLES / "golden-every-variant", "--impl", kernel)
    assert result.returncode == status, result.stdout


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("delta-bf16", "delta-state-in-storage-type"),
        ("gradients", "softmax-backward-grad-k-unscaled"),
        ("hidden-nan", "hidden-values-times-zero"),
    ],
)
def test_a_stored_counterexample_replays(attncheck_cli, name, kernel):
    file = SAMPLES / f"counterexample-{name}.safetensors"
    assert attncheck_cli("replay", file, *RIGHT).returncode == 0
    assert attncheck_cli("replay", file, "--impl", kernel).returncode == 1


def test_a_stored_suite_can_be_replaced(attncheck_cli, tmp_path):
    shutil.copytree(SAMPLES / "golden", tmp_path / "suite")
    assert attncheck_cli("golden", "generate", "suite", "--variant", "rope").returncode == 0
    assert not list((tmp_path / "suite").glob("softmax-*"))


def test_the_ids_of_a_stored_suite_still_exist():
    def ids(folder):
        return {v["id"] for v in json.loads((folder / "manifest.json").read_text())["vectors"]}

    assert ids(SAMPLES / "golden") <= ids(ROOT / "golden")


@pytest.mark.parametrize("name", REPORTS)
def test_a_stored_report_is_valid_and_renders(attncheck_cli, tmp_path, name):
    file = SAMPLES / "reports" / f"{name}.json"
    stored = json.loads(file.read_text())
    jsonschema.validate(stored, json.loads((ROOT / "reports" / "report.schema.json").read_text()))
    result = attncheck_cli("report", file, "--html", "r.html", "--report", "r.json")
    assert result.stderr == ""
    if not name.startswith("shard"):
        assert result.returncode == STATUSES[stored["verdict"]]
        assert holds(json.loads((tmp_path / "r.json").read_text()), stored)


def holds(now, stored):
    """Whether `now` has all that `stored` has. It may have further keys."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(now, stored, strict=True))
    return now == stored


def test_stored_shards_merge(attncheck_cli):
    shards = [SAMPLES / "reports" / f"shard{i}.json" for i in (1, 2)]
    assert attncheck_cli("report", *shards).returncode == 0


@pytest.mark.parametrize(
    ("change", "status", "message"), [({"a later key": [1]}, 0, ""), ({"format": 2}, 2, "found 2")]
)
def test_a_later_key_is_ignored_and_a_later_format_named(
    attncheck_cli, tmp_path, change, status, message
):
    def changed(text):
        return json.dumps(json.loads(text) | change)

    case = SAMPLES / "case.safetensors"
    with safe_open(case, "np") as file:
        entry = changed(file.metadata()["attncheck"])
    save_file(load_file(case), tmp_path / "case", {"attncheck": entry})
    (tmp_path / "report").write_text(changed((SAMPLES / "reports" / "bench.json").read_text()))
    manifest = shutil.copytree(SAMPLES / "golden", tmp_path / "suite") / "manifest.json"
    manifest.write_text(changed(manifest.read_text()))
    for command in (
        ["compare", "case", *RIGHT],
        ["report", "report"],
        ["golden", "verify", "suite"],
    ):
        result = attncheck_cli(*command)
        assert result.returncode == status
        assert message in result.stderr
