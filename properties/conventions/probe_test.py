"""`attncheck probe` states a kernel's conventions, and never excuses a fault."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTING = Path(__file__).parent / "testing"
slow = pytest.mark.peer


def function(name, variant="softmax", dtype="f32"):
    kernel = ["--impl", f"py:{TESTING / 'kernels.py'}:{name}", "--arrays", "numpy"]
    return kernel + (["--dtype", dtype] if dtype else []) + ["--variant", variant]


def pairs(words):
    return {" ".join(pair) for pair in zip(words[::2], words[1::2], strict=True)}


class Probed:
    def __init__(self, cli, arguments, cases=6):
        result = cli("probe", *arguments, "--cases", str(cases))
        assert result.returncode == 0, result.stderr
        assert not re.search("PASS|FAIL", result.stdout)
        self._cli = cli
        self.text = " ".join(result.stdout.split())
        self.line = result.stdout.splitlines()[-1]
        program, command, *self.words = shlex.split(self.line)
        assert (program, command) == ("attncheck", "check")
        assert pairs(arguments) <= pairs(self.words)
        self.added = pairs(self.words) - pairs(arguments)
        self.names_a_fault = "Likely faults" in self.text

    def check(self, cases=12):
        return self._cli("check", *self.words, "--cases", str(cases))


def options(text):
    return pairs(text.split())


@pytest.mark.parametrize(
    ("kernel", "stated"),
    [
        pytest.param(
            function("flash", dtype=None),
            "--dtype f16 --dtype bf16 --layout bshd --param align=bottom_right --param lse_base=2 "
            "--param lse_empty=inf --dim D=64,128 --dim Dv=D --without negative-scale "
            "--precision strict",
            marks=slow,
            id="flash",
        ),
        pytest.param(
            function("whole_tiles"),
            "--param causal=true --param scale=1.0 --dim D=8,16,24,32,40 --dim Hq=Hkv "
            "--dim Lk=128n --dim Lq=Lk --dim B=1n",
            id="whole tiles",
        ),
        pytest.param(
            function("gemma"),
            "--layout out=bshd --param align=bottom_right --param causal=true --param "
            "scale=0.08333333333333333 --param window_left=511 --param softcap=50.0",
            marks=slow,
            id="gemma",
        ),
        pytest.param(
            function("local"),
            "--param align=top_left --param window_left=21 --param window_right=21",
            marks=slow,
            id="local",
        ),
        pytest.param(
            function("decode"),
            "--layout k=bshd --layout v=bshd --param lse_sinks=false --dim Lq=1",
            marks=slow,
            id="decode",
        ),
        pytest.param(
            function("causal_only"),
            "--param causal=true --param align=top_left --param empty_rows=any --without softcap",
            marks=slow,
            id="causal only",
        ),
        pytest.param(
            function("linear", "linear"),
            "--layout bshd --param feature_map=identity --param normalize=none --param scale=0.125",
            marks=slow,
            id="linear",
        ),
        pytest.param(
            function("linear_with_epsilon", "linear"),
            "--param causal=false --param normalize=epsilon --param epsilon=1e-05",
            marks=slow,
            id="linear with epsilon",
        ),
        pytest.param(
            function("delta", "gated_delta"),
            "--param qk_norm=true --param scale=1.0 --dim Hq=H --always beta --always log_decay "
            "--without channel-decay",
            marks=slow,
            id="delta",
        ),
        pytest.param(
            function("rope", "rope"),
            "--layout bshd --param interleaved=true --param base=500000.0",
            marks=slow,
            id="rope",
        ),
        pytest.param(
            function("rmsnorm", "rmsnorm"), "--param epsilon=1e-05", marks=slow, id="rmsnorm"
        ),
    ],
)
def test_the_command_states_the_conventions_and_passes(attncheck_cli, kernel, stated):
    probed = Probed(attncheck_cli, kernel)
    assert probed.added == options(stated)
    assert not probed.names_a_fault
    result = probed.check()
    assert result.returncode == 0, result.stdout


def test_a_library_in_a_folder_with_an_awkward_name(attncheck_program, attncheck_cli, tmp_path):
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    include = Path(__file__).parents[2] / "tools" / "adapters" / "include"
    source, library = TESTING / "kernel.c", folder / "kernel.so"
    flags = ["-O2", "-shared", "-fPIC", "-I", include]
    subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)

    probed = Probed(attncheck_cli, ["--impl", f"lib:{library}"])
    assert probed.added == options(
        "--variant softmax --layout bshd --layout lse=bshd --param align=bottom_right "
        "--param causal=true --dim D=8,16 --dim Dv=D"
    )
    pasted = shlex.quote(str(attncheck_program)) + probed.line.removeprefix("attncheck")
    assert subprocess.run(f"{pasted} --cases 8", shell=True, check=False).returncode == 0


@slow
def test_a_program_that_ignores_what_it_is_told(attncheck_cli):
    program = shlex.join([sys.executable, str(TESTING / "program.py")])
    probed = Probed(
        attncheck_cli,
        ["--impl", f"exec:{program}", "--variant", "softmax", "--dtype", "f32", "--dim", "D=16"],
    )
    assert {"--param align=bottom_right", "--param scale=null"} < probed.added
    assert "causality as each case says" in probed.text
    assert not probed.names_a_fault
    assert probed.check().returncode == 0


@slow
def test_sdpa(attncheck_cli):
    pytest.importorskip("torch")
    Path("sdpa.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as sdpa\n"
        "def kernel(q, k, v, causal, scale):\n"
        "    return sdpa(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)\n"
    )
    kernel = ["--impl", "py:sdpa.py:kernel", "--variant", "softmax", "--dtype", "bf16"]
    probed = Probed(attncheck_cli, kernel, cases=64)
    assert probed.added - {"--precision strict"} == {"--param align=top_left"}
    assert probed.check(cases=100).returncode == 0


@pytest.mark.parametrize(
    ("name", "stated", "named"),
    [
        ("drops_the_last_tile", "--param causal=true --param align=top_left", "wrong with Lk=1, "),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                ("stops_at_1024_keys", "", "wrong with Lk=1280, Lk=4352, and right with"),
                ("sees_one_key_ahead", "", "no convention explains"),
                ("is_causal_only_when_long", "--param align=top_left", "causal=false in others"),
                ("changes_its_corner", "--param align=top_left", "only so that `check` tries"),
                ("has_no_corner", "--param align=top_left", "only so that `check` tries"),
                ("ignores_its_scale", "", "it ignores `scale`"),
                ("scales_one_percent_off", "--dim D=64 --dim Dv=D", "a scale 1.01 times"),
                ("scales_by_its_padded_head", "--dim D=80 --dim Dv=D", "with D padded"),
                ("scales_for_base_2", "--dim D=64 --dim Dv=D", "a scale 1.44 times"),
                ("tiles_its_heads", "", "reads key head h mod Hkv"),
                ("counts_the_query_in_its_window", "--param align=top_left", "window_left + 1"),
                ("leaves_empty_rows_unwritten", "--param align=bottom_right", "unwritten"),
                ("asserts_its_sizes", "", "yourself: --dim D=64,128 --dim Dv=D"),
                ("tf32_and_a_bug", "", "not stated while other results are wrong"),
            ]
        ),
    ],
)
def test_a_fault_is_named_and_the_command_fails_on_it(attncheck_cli, name, stated, named):
    probed = Probed(attncheck_cli, function(name), cases=12)
    assert probed.added == options(stated)
    assert probed.names_a_fault
    assert named in probed.text
    # A few cases meet only the common faults.
    assert any(probed.check(cases).returncode == 1 for cases in (4, 40, 200))


@slow
@pytest.mark.parametrize("verb", ["crashes", "hangs"])
def test_a_crash_or_a_hang_is_no_refusal(attncheck_cli, verb):
    probed = Probed(attncheck_cli, [*function(f"{verb}_on_seven_keys"), "--timeout", "5"])
    assert f"it {verb} with Lk=7" in probed.text
    assert "--dim" not in probed.line


@slow
def test_a_looser_contract_comes_with_its_cost(attncheck_cli):
    probed = Probed(attncheck_cli, function("tf32"), cases=40)
    assert probed.added == {"--precision tf32"}
    assert re.search(r"budgets of out in f32 are [\d.]+ times those of fused", probed.text)
    assert probed.check(cases=40).returncode == 0


@slow
def test_what_the_user_has_stated_stays(attncheck_cli):
    given = ["--dim", "D=64", "--param", "align=top_left", "--layout", "bshd"]
    probed = Probed(
        attncheck_cli, [*function("flash", dtype="f16"), *given, "--precision", "fused"]
    )
    assert not any(
        re.match("--(dtype|layout|precision|dim D=|param align)", o) for o in probed.added
    )
    assert probed.names_a_fault


@pytest.mark.parametrize(
    "fault",
    [
        "rope-other-pairing",
        *(pytest.param(f, marks=slow) for f in ["always-top-left", "scores-in-bf16"]),
    ],
)
def test_a_built_in_kernel_is_excused_nothing(attncheck_cli, fault):
    probed = Probed(attncheck_cli, ["--impl", fault, "--dtype", "f32"])
    assert all(option.startswith("--variant") for option in probed.added)
    assert probed.names_a_fault


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--impl is required"),
        (["--impl", "loop", "--impl", "simd"], "one --impl"),
        (["--impl", "loop", "--variant", "rope", "--dim", "Lq=1"], "unknown dimension"),
        (["--impl", "always-top-left", "--variant", "rope"], "does not implement rope"),
        (["--impl", "py:absent.py:kernel"], "absent.py"),
        (
            ["--impl", f"exec:{shutil.which('false')}", "--variant", "swiglu"],
            "exited with status 1",
        ),
        pytest.param(function("refuses_everything"), "it refused: not today", marks=slow),
    ],
)
def test_what_cannot_be_probed_gives_no_command(attncheck_cli, arguments, cause):
    result = attncheck_cli("probe", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
