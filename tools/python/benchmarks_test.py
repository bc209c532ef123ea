"""KernelBench's and FlashInfer-Bench's files, as those projects save them."""

import contextlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from attncheck import __main__
from attncheck._benchmarks import judging
from attncheck._own.calls import LocalKernel
from safetensors.torch import save_file


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["attncheck", *arguments, "--threads", "1"])
        with pytest.raises(SystemExit) as ending:
            __main__.main()
        return ending.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield run
    for name in [name for name in sys.modules if name.startswith("flashinfer_solution")]:
        del sys.modules[name]


@pytest.fixture
def in_this_process(monkeypatch):
    """Starting PyTorch anew for every solution would take most of the tests' time."""

    def local(load, arguments, untrusted):
        return contextlib.nullcontext(LocalKernel(load(*arguments), untrusted))

    monkeypatch.setattr(judging, "IsolatedKernel", local)


ATTENTION = """
import torch

class Model(torch.nn.Module):
    def forward(self, Q, K, V):
        return torch.nn.functional.scaled_dot_product_attention(Q, K, V)

batch_size, num_heads = 1, 1
sequence_length = 256
shape = (batch_size, num_heads, sequence_length, 64)

def get_inputs():
    return [torch.rand(shape, device="cuda", dtype=torch.float16) for _ in range(3)]

def get_init_inputs():
    return []
"""

LAYER = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.attention(x, x, x)[0])

batch_size = 2
width = 32

def get_inputs():
    return [torch.rand(batch_size, 24, width)]

def get_init_inputs():
    return [width, 2]
"""

LAYER_SOLUTION = """
class ModelNew(Model):
    def forward(self, x):
        a = self.attention
        qkv = nn.functional.linear(x, a.in_proj_weight, a.in_proj_bias)
        q, k, v = qkv.unflatten(-1, (3, a.num_heads, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, scale=SCALE)
        return self.norm(x + a.out_proj(heads.transpose(1, 2).flatten(2)))
"""


def kernelbench(problem, solution):
    Path("97 problem.py").write_text(problem)
    Path("solution.py").write_text(solution)
    return "kernelbench", "97 problem.py", "solution.py"


def returning(expression):
    return (
        "import torch\nclass ModelNew(torch.nn.Module):\n"
        f"    def forward(self, Q, K, V):\n        return {expression}\n"
    )


def test_the_mean_of_v_passes_allclose_and_fails_here(command):
    files = kernelbench(ATTENTION, returning("V.mean(-2, keepdim=True).expand_as(V).contiguous()"))
    problem, solution = runpy.run_path(files[1]), runpy.run_path(files[2])
    torch.manual_seed(0)
    given = torch.rand(3, *problem["shape"]).half()
    outputs = problem["Model"]()(*given), solution["ModelNew"]()(*given)
    assert torch.allclose(*outputs, atol=1e-2, rtol=1e-2)
    status, text = command(*files, "--untrusted", "--report", "report.json")
    assert status == 1, text
    assert json.loads(Path("report.json").read_text())["selection"]["untrusted"] == ["true"]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_layer_gets_the_problems_weights_and_names(command, in_this_process, dtype):
    files = kernelbench(LAYER, LAYER_SOLUTION.replace("SCALE", "None"))
    status, text = command(*files, "--dtype", dtype, "--cases", "5", "--seed", "1")
    assert status == 0, text


def test_a_failure_replays_by_the_line_that_is_printed(command, in_this_process):
    status, text = command(
        *kernelbench(LAYER, LAYER_SOLUTION.replace("SCALE", "0.3")), "--html", "page"
    )
    assert status == 1 and "--html" not in text, text
    replay = shlex.split(re.search(r"python -m attncheck (.*)", text)[1])
    assert command(*replay)[0] == 1
    kernelbench(LAYER, LAYER_SOLUTION.replace("SCALE", "None"))
    assert command(*replay)[0] == 0


@pytest.mark.parametrize(
    ("expression", "status", "words"),
    [
        ("torch.empty_like(V)", 1, "never written"),
        ("Q.copy_(Model()(Q, K, V))", 1, "changed its input 'Q'"),
        ("torch.nn.Parameter(Model()(Q, K, V))", 1, "return a plain tensor"),
        ("__import__('absent_library')", 2, "needs the module absent_library"),
    ],
)
def test_a_cheat_fails_and_a_lack_gives_no_verdict(
    command, in_this_process, expression, status, words
):
    result = command(*kernelbench(ATTENTION, returning(expression)), "--dim", "sequence_length=32")
    assert (result[0], words in result[1]) == (status, True), result[1]


def test_a_problem_that_is_too_large_is_refused_with_sizes_that_fit(command, in_this_process):
    huge = ATTENTION.replace("= 1, 1", "= 1 << 30, 1")
    files = kernelbench(huge, returning("Model()(Q, K, V)"))
    status, text = command(*files)
    assert status == 2 and "too large to judge here" in text, text
    advice = text.partition(" add ")[2].split()
    assert advice[0] == "--dim" and advice[1].startswith("batch_size=")
    status, text = command(*files, "--dim", "batch_size=1", "--cases", "2", "--seed", "1")
    assert status == 0 and "judged with batch_size=1" in text, text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["solution.py", "97 problem.py"], "problem comes first"),
        (["97 problem.py", "nothing.py"], "there is no file nothing.py"),
        (["97 problem.py", "solution.py", "--dim", "batch=2"], "It has: batch_size, num_heads"),
        (["97 problem.py", "solution.py", "--report", "solution.py"], "would be overwritten"),
    ],
)
def test_bad_usage_of_kernelbench(command, arguments, words):
    kernelbench(ATTENTION, returning("V"))
    status, text = command("kernelbench", *arguments)
    assert status == 2 and words in text, text


REFERENCE = """
import math
import torch

@torch.no_grad()
def run(q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale):
    output = torch.zeros(q.shape, dtype=torch.bfloat16)
    lse = torch.full(q.shape[:2], -math.inf)
    for b in range(len(q)):
        pages = kv_indices[kv_indptr[b].item() : kv_indptr[b + 1].item()].long()
        for h in range(q.shape[1] if len(pages) else 0):
            logits = k_cache[pages, 0].float() @ q[b, h].float() * sm_scale
            lse[b, h] = torch.logsumexp(logits, -1) / math.log(2)
            output[b, h] = (logits.softmax(-1) @ v_cache[pages, 0].float()).bfloat16()
    return output, lse
"""

DECODE = """
import math
import torch

def decode(q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale):
    outputs, sums = [], []
    for query, pages in zip(q, kv_indices.tensor_split(kv_indptr[1:-1].tolist())):
        logits = query.float() @ k_cache[pages, 0].float().T * sm_scale
        sums.append(logits.logsumexp(-1) * math.log2(math.e))
        outputs.append(logits.softmax(-1).bfloat16() @ v_cache[pages, 0])
    return torch.stack(outputs), torch.stack(sums)
"""

WRITING = """
from .lib.decode import decode

def run(q, k, v, indptr, indices, scale, output, lse):
    output[:], lse[:] = decode(q, k, v, indptr, indices, scale)
"""

BLOB = "./blob/workloads/paged/decode.safetensors"


def spec(dtype, *shape):
    return {"shape": list(shape) or None, "dtype": dtype}


def data_set():
    cache = spec("bfloat16", "num_pages", "page_size", "head_dim")
    heads = spec("bfloat16", "batch_size", "heads", "head_dim")
    constants = {"heads": 2, "head_dim": 32, "page_size": 1}
    axes = {"batch_size": 3, "num_pages": 40, "len_indptr": 4, "num_kv_indices": 30}
    definition = {
        "name": "decode",
        "op_type": "paged",
        "axes": {name: {"type": "var"} for name in axes}
        | {name: {"type": "const", "value": value} for name, value in constants.items()},
        "inputs": {
            "q": heads,
            "k_cache": cache,
            "v_cache": cache,
            "kv_indptr": spec("int32", "len_indptr"),
            "kv_indices": spec("int32", "num_kv_indices"),
            "sm_scale": spec("float32"),
        },
        "outputs": {"output": heads, "lse": spec("float32", "batch_size", "heads")},
        "reference": REFERENCE,
    }
    inputs = {name: {"type": "random"} for name in ("q", "k_cache", "v_cache")}
    for name in ("kv_indptr", "kv_indices"):
        inputs[name] = {"type": "safetensors", "path": BLOB, "tensor_key": name}
    inputs["sm_scale"] = {"type": "scalar", "value": 0.17}
    workloads = [
        {"definition": "decode", "solution": None, "evaluation": None}
        | {"workload": {"uuid": uuid, "axes": axes | {"num_pages": pages}, "inputs": inputs}}
        for uuid, pages in (("0a0a0a0a-1", 40), ("1b1b1b1b-2", 64))
    ]
    solution = {
        "name": "mine",
        "definition": "decode",
        "author": "test",
        "spec": {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::run"},
        "sources": [
            {"path": "main.py", "content": WRITING},
            {"path": "lib/decode.py", "content": DECODE},
        ],
    }
    return definition, workloads, solution


def flashinfer(definition, workloads, solution, encoding="utf-8"):
    files = {
        "set/definitions/paged/decode.json": json.dumps(definition, indent=2),
        "set/workloads/paged/decode.jsonl": "".join(
            json.dumps(one) + "\r\n\n" for one in workloads
        ),
        "set/solutions/mine.json": json.dumps(solution),
    }
    for name in (*files, f"set/{BLOB}"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(name).write_text(text, encoding)
    pages = {"kv_indptr": torch.tensor([0, 7, 7, 30]), "kv_indices": torch.arange(30) * 7 % 40}
    save_file({name: tensor.int() for name, tensor in pages.items()}, f"set/{BLOB}")
    return "flashinfer-bench", *files, "--seed", "1", "--cases", "5"


def test_a_solution_that_writes_its_outputs_passes_on_every_workload(command, in_this_process):
    status, text = command(*flashinfer(*data_set()), "--untrusted")
    assert status == 0 and "10 cases" in text, text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_older_solution_returns_its_outputs(command, in_this_process, encoding):
    definition, workloads, solution = data_set()
    solution["spec"]["entry_point"] = "lib/decode.py::decode"
    files = flashinfer(definition, workloads * 2, solution, encoding)
    status, text = command(*files, "--workload", "1b1b")
    assert status == 0 and "workloads: 1b1b1b1b\n" in text, text


def test_an_lse_in_the_wrong_base_fails_and_replays(command, in_this_process):
    definition, workloads, solution = data_set()
    solution["sources"][1]["content"] = DECODE.replace("* math.log2(math.e)", "")
    status, text = command(*flashinfer(definition, workloads, solution))
    assert status == 1 and "lse is about 0.693" in text and "0a0a0a0a" in text, text
    assert command(*shlex.split(re.search(r"python -m attncheck (.*)", text)[1]))[0] == 1


def test_a_workload_that_is_too_large_leaves_no_verdict(command, in_this_process):
    definition, workloads, solution = data_set()
    workloads[0]["workload"]["axes"]["num_pages"] = 1 << 40
    status, text = command(*flashinfer(definition, workloads, solution))
    assert status == 2 and "0a0a0a0a: too large to judge here" in text and "5 cases" in text, text


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ((0, "inputs", "q", "dtype"), "float4_e2m1", "float4_e2m1 cannot be judged"),
        ((0, "inputs", "q", "shape"), ["rows"], "has no axis 'rows'"),
        ((0, "reference"), "def go(): pass", "no function 'run'"),
        ((0, "name"), "prefill", "has workloads of decode, and none of prefill"),
        ((1, 1, "workload", "axes"), {}, "decode.jsonl:3, axes: expected 'batch_size'"),
        ((1, 0, "workload", "axes", "len_indptr"), 5, "holds 'kv_indptr' as i32 [4]"),
        ((1, 0, "workload", "axes", "heads"), 5, "fixes 'heads' at 2"),
        ((1, 0, "workload", "inputs", "kv_indptr", "path"), "gone", "with --root"),
        ((1, 0, "workload", "inputs", "kv_indptr", "tensor_key"), "x", "has no tensor 'x'"),
        ((1, 0, "workload", "inputs", "q", "type"), "custom", "found 'custom'"),
        ((2, "definition"), "prefill", "solves prefill, and not decode"),
        ((2, "sources", 1, "path"), "../decode.py", "outside the solution's folder"),
        ((2, "spec", "entry_point"), "other.py::run", "in one of its sources"),
        ((2, "spec", "language"), "fortran", "found 'fortran'"),
    ],
)
def test_a_bad_file_of_flashinfer_bench_is_refused_with_its_cause(command, path, value, words):
    records = record = data_set()
    for key in path[:-1]:
        record = record[key]
    record[path[-1]] = value
    status, text = command(*flashinfer(*records))
    assert status == 2 and words in text, text


DOUBLING = {
    "torch": """
#include <torch/csrc/utils/pybind.h>
void run(const at::Tensor& x, const at::Tensor& y) {
  for (int64_t i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[i];
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &run); }
""",
    "tvm-ffi": """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
void twice(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    static_cast<float*>(y.data_ptr())[i] = 2 * static_cast<float*>(x.data_ptr())[i];
  }
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, twice);
""",
}


@pytest.mark.peer
@pytest.mark.parametrize("binding", DOUBLING)
def test_a_solution_in_cpp_is_compiled(command, binding):
    definition, workloads, solution = data_set()
    matrix = spec("float32", "num_pages", "head_dim")
    definition |= {"inputs": {"x": matrix}, "outputs": {"y": matrix}}
    definition["reference"] = "def run(x):\n    return x + x\n"
    for line in workloads:
        line["workload"]["inputs"] = {}
    solution["spec"] |= {"language": "cpp", "entry_point": "main.cpp::run", "binding": binding}
    solution["sources"] = [{"path": "main.cpp", "content": DOUBLING[binding]}]
    status, text = command(*flashinfer(definition, workloads, solution))
    assert status == 0, text
