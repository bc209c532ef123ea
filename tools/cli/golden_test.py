"""The golden commands as a port's author uses them."""

import hashlib
import json
import re
import resource
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs" / "golden.md"
ROPE = ["--variant", "rope", "--dtype", "f32"]


def vectors_in(folder):
    return json.loads((folder / "manifest.json").read_text())["vectors"]


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def suite(attncheck_cli, tmp_path):
    assert attncheck_cli("golden", "generate", "suite", *ROPE).returncode == 0
    return tmp_path / "suite"


@pytest.fixture
def results(suite, tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()
    for vector in vectors_in(suite):
        out = load_file(suite / vector["file"])["expected.out"].astype(np.float32)
        save_file({"out": out}, folder / vector["file"])
    return folder


def test_safetensors_opens_every_vector(attncheck_cli, tmp_path):
    assert attncheck_cli("golden", "generate", "all").returncode == 0
    for vector in vectors_in(tmp_path / "all"):
        path = tmp_path / "all" / vector.pop("file")
        assert hashlib.sha256(path.read_bytes()).hexdigest() == vector.pop("sha256")
        with safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["attncheck"]) == {"format": 1, **vector}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        assert tensors["expected.out"].shape == tensors["budget.out"].shape


# Stands for another C library: each inexact result is one step higher.
OTHER_LIBM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#define NUDGE(name, parameters, arguments)                                  \
  double name parameters {                                                  \
    static double(*real) parameters;                                        \
    real = real ? real : dlsym(RTLD_NEXT, #name);                           \
    const double y = real arguments;                                        \
    return isfinite(y) && y != rint(y) ? nextafter(y, INFINITY) : y;        \
  }
NUDGE(pow, (double x, double power), (x, power))
""" + "".join(
    f"NUDGE({name}, (double x), (x))\n"
    for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh")
)


def test_the_last_bits_of_the_c_library_change_no_vector(attncheck_cli, tmp_path, monkeypatch):
    compiler = [
        "cc",
        "-shared",
        "-fPIC",
        "-fno-builtin",
        "-xc",
        "-",
        "-o",
        "libm.so",
        "-lm",
        "-ldl",
    ]
    subprocess.run(compiler, input=OTHER_LIBM, text=True, check=True)
    attncheck_cli("golden", "generate", "plain")
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "libm.so"))
    assert subprocess.run([sys.executable, "-c", "from math import *; exit(exp(1) > e)"]).returncode
    attncheck_cli("golden", "generate", "nudged")
    pairs = zip(vectors_in(tmp_path / "plain"), vectors_in(tmp_path / "nudged"), strict=True)
    assert [plain["id"] for plain, nudged in pairs if plain != nudged] == []


def test_the_reader_in_the_docs_agrees_with_verify(attncheck_cli, tmp_path):
    (reader,) = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    selection = ["--variant", "softmax", "--dtype", "bf16", "--dim", "Lk=0..16"]
    attncheck_cli("golden", "generate", "suite", *selection)
    (tmp_path / "results").mkdir()
    for vector in vectors_in(tmp_path / "suite"):
        faulty = "softmax-backward-mean-dropped" if "-grad-" in vector["id"] else "always-top-left"
        arguments = ["--impl", faulty, "-o", f"results/{vector['file']}"]
        assert attncheck_cli("run", f"suite/{vector['file']}", *arguments).returncode == 0

    command = [sys.executable, "-c", reader, "suite", "results"]
    alone = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    verify = attncheck_cli("golden", "verify", "suite", "--results", "results", "--report", "r")
    failed = json.loads((tmp_path / "r").read_text())["golden"]["not_passed"]
    assert (alone.returncode, alone.stderr, verify.returncode) == (1, "", 1)
    assert {line.split()[1] for line in alone.stdout.splitlines()} == {v["id"] for v in failed}


def test_the_reader_in_the_docs_takes_a_skip_but_no_missing_result(results):
    def run_reader():
        (reader,) = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
        command = [sys.executable, "-c", reader, "suite", "results"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, (result.stdout + result.stderr).strip()

    (results / "rope-base-f32.safetensors").unlink()
    assert run_reader() == (1, "MISSING rope-base-f32")
    (results / "rope-base-f32.skip").touch()
    assert run_reader() == (0, "")
    for file in results.iterdir():
        file.rename(file.with_suffix(".skip"))
    assert run_reader() == (1, "nothing was judged")


@pytest.mark.parametrize(
    ("entries", "status"), [({"reviewed": {"by": "me"}, "a.b": 1}, 0), ({"contract": "eager"}, 2)]
)
def test_only_known_keys_of_a_vector_must_match_its_file(attncheck_cli, suite, entries, status):
    vectors = vectors_in(suite)
    vectors[1] |= entries
    (suite / "manifest.json").write_text(json.dumps({"format": 1, "vectors": vectors}))
    assert attncheck_cli("golden", "verify", suite, "--impl", "loop").returncode == status


def test_results_in_any_file_type_pass(attncheck_cli, results):
    halves, base = results / "rope-halves-f32.safetensors", results / "rope-base-f32.safetensors"
    np.savez(halves.with_suffix(".npz"), **load_file(halves))
    np.save(base.with_suffix(".npy"), load_file(base)["out"])
    verify = ["golden", "verify", "suite", "--results", "results"]
    assert "several results" in attncheck_cli(*verify).stderr
    halves.unlink()
    base.unlink()
    assert attncheck_cli(*verify).returncode == 0


def test_a_missing_result_is_no_pass_unless_it_is_skipped(attncheck_cli, results):
    verify = ["golden", "verify", "suite", "--results", "results"]
    (results / "rope-base-f32.safetensors").unlink()
    result = attncheck_cli(*verify)
    assert result.returncode == 2
    assert "no result for rope-base-f32" in result.stdout
    (results / "rope-base-f32.skip").touch()
    assert attncheck_cli(*verify).returncode == 0
    for file in results.iterdir():
        file.rename(file.with_suffix(".skip"))
    assert attncheck_cli(*verify).returncode == 2


def test_a_result_without_gradients_is_skipped_and_a_wrong_one_fails(attncheck_cli, suite, results):
    def verify(**outputs):
        save_file(outputs, results / name)
        selection = ["--results", results, "--vector", "rope-grad-halves-f32"]
        return attncheck_cli("golden", "verify", suite, *selection)

    name = "rope-grad-halves-f32.safetensors"
    out, gradient = (load_file(suite / name)[key] for key in ("expected.out", "expected.grad.x"))
    assert verify(out=out, **{"grad.x": gradient}).returncode == 0
    assert verify(out=out, **{"grad.x": -gradient}).returncode == 1
    assert verify(out=-out).returncode == 1
    forward_only = verify(out=out)
    assert forward_only.returncode == 2
    assert "it gives no gradients" in forward_only.stdout


KERNELS = """
import torch.nn.functional as F

def sdpa(q, k, v, scale):
    return F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)

def rmsnorm(x, weights, epsilon):
    return F.rms_norm(x, x.shape[-1:], weights["weight"], epsilon)

def forward_only(x, weights, epsilon):
    return rmsnorm(x, weights, epsilon).detach()
"""


@pytest.mark.parametrize(
    ("variant", "function", "options", "skipped"),
    [
        ("softmax", "sdpa", ["--gradients"], False),
        ("rmsnorm", "rmsnorm", ["--gradients"], False),
        ("rmsnorm", "forward_only", [], True),
    ],
)
def test_pytorch_passes(attncheck_cli, tmp_path, variant, function, options, skipped):
    (tmp_path / "kernels.py").write_text(KERNELS)
    attncheck_cli("golden", "generate", "suite", "--variant", variant)
    kernel = ["--impl", f"py:kernels.py:{function}", *options]
    result = attncheck_cli("golden", "verify", "suite", *kernel, "--report", "r.json")
    assert result.returncode == 0, result.stdout + result.stderr
    not_passed = json.loads((tmp_path / "r.json").read_text())["golden"]["not_passed"]
    assert (f"{variant}-grad-random-bf16" in {vector["id"] for vector in not_passed}) == skipped


def test_outputs_that_were_not_judged_are_named(attncheck_cli, tmp_path):
    suite, name = ROOT / "testdata" / "format-1" / "golden", "linear-decode-f32"
    np.save(tmp_path / name, load_file(suite / f"{name}.safetensors")["expected.out"])
    result = attncheck_cli("golden", "verify", suite, "--results", ".", "--vector", name)
    assert result.returncode == 0
    assert "not judged where absent: final_s, final_z" in result.stdout


def test_a_wrong_element_is_named_and_replayed(attncheck_cli, results):
    out = load_file(results / "rope-offset-f32.safetensors")["out"]
    out[0, 0, 2, 5] += 1e-3
    save_file({"out": out}, results / "rope-offset-f32.safetensors")
    result = attncheck_cli("golden", "verify", "suite", "--results", "results")
    assert result.returncode == 1
    assert "out[0,0,2,5]" in result.stdout
    replay = attncheck_cli(*shlex.split(result.stdout.split("replay: attncheck")[1].split("\n")[0]))
    assert replay.returncode == 1
    assert "\n1 case," in replay.stdout


@pytest.mark.parametrize(
    "selection", [["--variant", "linear"], ["--dtype", "f16"], ["--vector", "rope-halve-f32"]]
)
def test_judging_nothing_is_no_pass(attncheck_cli, suite, selection):
    assert attncheck_cli("golden", "verify", suite, "--impl", "loop", *selection).returncode == 2


@pytest.mark.parametrize("judged", [[], ["--impl", "loop"]])
def test_damaged_and_absent_vectors_are_named(attncheck_cli, suite, judged):
    content = bytearray((suite / "rope-base-f32.safetensors").read_bytes())
    content[-1] ^= 1
    (suite / "rope-base-f32.safetensors").write_bytes(content)
    (suite / "rope-offset-f32.safetensors").unlink()
    result = attncheck_cli("golden", "verify", suite, *judged)
    assert result.returncode == 2
    named = set(re.findall(r"rope-\S+\.safetensors", result.stdout))
    assert named == {"rope-base-f32.safetensors", "rope-offset-f32.safetensors"}


def test_generating_again_replaces_the_suite_and_keeps_other_files(attncheck_cli, suite):
    (suite / "notes.txt").write_text("mine")
    options = ["--variant", "rope", "--dtype", "f16", "--seed", "2"]
    assert attncheck_cli("golden", "generate", suite, *options).returncode == 0
    listed = {vector["file"] for vector in vectors_in(suite)}
    assert set(contents(suite)) == {*listed, "manifest.json", "notes.txt"}
    assert attncheck_cli("golden", "verify", suite, "--impl", "loop").returncode == 0


@pytest.mark.parametrize(
    "name", ["manifest.json", "rope-base-f32.safetensors", "rope-base-f16.safetensors"]
)
def test_generating_never_overwrites_a_file_of_the_users(attncheck_cli, suite, name):
    (suite / name).write_text('{"name": "my web app"}')
    before = contents(suite)
    result = attncheck_cli("golden", "generate", suite, "--variant", "rope", "--seed", "1")
    assert result.returncode == 2
    assert name in result.stderr
    assert contents(suite) == before


def test_a_manifest_cannot_point_outside_its_folder(attncheck_cli, suite):
    (suite / "rope-base-f32.safetensors").rename(suite.parent / "rope-base-f32.safetensors")
    manifest = suite / "manifest.json"
    manifest.write_text(manifest.read_text().replace("rope-base-f32", "../rope-base-f32"))
    assert attncheck_cli("golden", "generate", suite, *ROPE).returncode == 2
    assert (suite.parent / "rope-base-f32.safetensors").exists()


# The system kills the program at the first file that is bigger: while it copies the old vectors,
# and while it writes the new ones.
@pytest.mark.parametrize("largest_file", [2_000, 50_000])
def test_a_killed_run_leaves_the_old_suite(attncheck_cli, attncheck_program, suite, largest_file):
    def limit():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    old = [vector["sha256"] for vector in vectors_in(suite)]
    generate = ["golden", "generate", suite, *ROPE, "--dim", "D=256", "--seed", "1"]
    killed = subprocess.run([attncheck_program, *generate], preexec_fn=limit, check=False)
    assert killed.returncode == -signal.SIGXFSZ
    assert [vector["sha256"] for vector in vectors_in(suite)] == old
    assert attncheck_cli("golden", "verify", suite, "--impl", "loop").returncode == 0

    assert attncheck_cli(*generate).returncode == 0
    assert attncheck_cli("golden", "verify", suite, "--impl", "loop").returncode == 0
    assert all(vector["seed"] == "1" for vector in vectors_in(suite))


@pytest.mark.parametrize("target", ["suite", "new/folder"])
@pytest.mark.parametrize("largest_file", [2_000, 50_000])
def test_a_full_disk_leaves_everything_as_it_was(attncheck_program, suite, target, largest_file):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    before = contents(suite.parent), contents(suite)
    command = [attncheck_program, "golden", "generate", target, *ROPE, "--dim", "D=256"]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 2
    assert "cannot write" in result.stderr
    assert (contents(suite.parent), contents(suite)) == before


@pytest.mark.parametrize(
    ("specialty", "fault"),
    [
        ("cos", "rope-tables-read-as-halves"),
        ("inv_freq", "rope-inv-freq-in-storage-type"),
        ("scaling", "rope-longrope-switch-early"),
        ("attention_factor", "rope-attention-factor-on-all-channels"),
        ("sections", "rope-interleaving-never-ends"),
        ("qk_norm", "delta-norm-epsilon-outside-root"),
        ("value_heads", "delta-value-heads-tiled"),
        ("wide_beta", "delta-wide-beta-misread"),
    ],
)
def test_vectors_of_rope_and_delta_specialties(attncheck_cli, specialty, fault):
    variant = "rope" if fault.startswith("rope") else "gated_delta"
    options = ["--variant", variant, "--dtype", "bf16", "--always", specialty]
    assert attncheck_cli("golden", "generate", "suite", *options).returncode == 0
    assert attncheck_cli("golden", "verify", "suite", "--impl", "loop").returncode == 0
    assert attncheck_cli("golden", "verify", "suite", "--impl", fault).returncode == 1
