"""attncheck.watch on plain PyTorch modules."""

import copy
import ctypes
import gc
import json
import shlex
import threading
import weakref
from pathlib import Path
from xml.etree import ElementTree

import attncheck
import jsonschema
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported_sdpa

SCHEMA = Path(__file__).parents[2] / "reports" / "report.schema.json"
HEADS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 192)

    def forward(self, x):
        q, k, v = (3 * self.qkv(x)).unflatten(2, (3, HEADS, 16)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + out.transpose(1, 2).flatten(2)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)


def random(*shape):
    return torch.randn(shape)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return nn.Sequential(Block(), Block(), Block())


def plant(monkeypatch, call, head, factor=1.2):
    """Gives one head of one call of the model's three another scale."""
    made = []

    def sdpa(q, k, v, **options):
        out = imported_sdpa(q, k, v, **options)
        if len(made) % 3 == call:
            wrong = imported_sdpa(q, k, v, **options, scale=factor / 4)
            out = torch.where(torch.arange(HEADS)[:, None, None] == head, wrong, out)
        made.append(None)
        return out

    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)


def what_is_patched():
    return (
        nn.Module.__call__,
        F.scaled_dot_product_attention,
        torch.overrides.has_torch_function,
        torch.overrides.has_torch_function((torch.ones(1),)),
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_right_model_passes_with_the_same_results_and_gradients(model, dtype):
    x = random(2, 12, 64).to(dtype).requires_grad_()
    expected = model.to(dtype)(x)
    with attncheck.watch(model) as seen:
        out = model(x)
    assert seen.report.passed, seen.report
    assert [(call.module, call.verdict) for call in seen.calls] == [(m, "pass") for m in "012"]
    assert seen.calls[1].report.passed
    assert torch.equal(out, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (out, expected)))
    assert not Path("failures").exists()


def test_it_names_and_saves_the_first_wrong_call(model, monkeypatch, attncheck_cli):
    plant(monkeypatch, call=1, head=2)
    with attncheck.watch(model, failures="wrong calls") as seen:
        model(random(2, 12, 64))
        model(random(2, 12, 64))
    assert [call.verdict for call in seen.calls] == ["pass", "fail", "pass"] * 2
    assert [call.wrong_heads for call in seen.calls] == [[], [2], []] * 2
    assert seen.report.verdict == "fail"
    assert "FAIL  call 1 · 1 · head 2" in seen.report
    assert "..X." in seen.report
    assert "a scale 1.2 times" in seen.report

    [failure] = seen.report.data["watch"]["failures"]
    replayed = attncheck_cli(*shlex.split(failure["replay"])[1:])
    assert replayed.returncode == 1
    assert failure["message"] in replayed.stdout
    assert attncheck_cli("compare", failure["file"], "--impl", "loop").returncode == 0


def test_a_head_that_is_inside_its_budget_is_named(monkeypatch):
    plant(monkeypatch, call=0, head=3, factor=1.01)
    model = Calls(lambda *inputs: F.scaled_dot_product_attention(*inputs))
    with attncheck.watch(model) as seen:
        model(*random(3, 1, HEADS, 256, 16).bfloat16())
    assert [call.wrong_heads for call in seen.calls] == [[3]]
    assert "inside its budget" in seen.report


def test_a_kernel_that_is_put_in_place_during_the_watch_is_judged(model, monkeypatch):
    with attncheck.watch(model) as seen:
        plant(monkeypatch, call=2, head=0)
        model(random(1, 5, 64))
    assert [call.verdict for call in seen.calls] == ["pass", "pass", "fail"]
    monkeypatch.undo()
    assert F.scaled_dot_product_attention is imported_sdpa


def test_the_saved_forms_show_what_the_report_does(monkeypatch, attncheck_cli):
    model = nn.Sequential()
    for name in ("first", "<b>&", "last"):
        model.add_module(name, Block())
    plant(monkeypatch, call=1, head=0)
    views = {"report": "r.json", "junit": "r.xml", "markdown": "r.md", "html": "r.html"}
    with attncheck.watch(model, **views) as seen:
        model(random(1, 5, 64))
    assert json.loads(Path("r.json").read_text()) == seen.report.data
    jsonschema.validate(seen.report.data, json.loads(SCHEMA.read_text()))
    totals = ElementTree.parse("r.xml").getroot()
    assert (totals.get("tests"), totals.get("failures")) == ("3", "1")
    assert "by layer and head" in Path("r.html").read_text()
    assert "<b>&" not in Path("r.html").read_text() + Path("r.md").read_text()
    rendered = attncheck_cli("report", "r.json")
    assert rendered.returncode == 1
    assert rendered.stdout.strip() in seen.report


def test_a_folder_that_cannot_be_made_loses_no_verdict(model, monkeypatch):
    plant(monkeypatch, call=0, head=0)
    Path("failures").touch()
    with attncheck.watch(model) as seen:
        model(random(1, 5, 64))
    assert seen.report.verdict == "fail"
    assert "the case was not saved" in seen.report


def left_padded(value):
    """The first two rows of the second batch item see no key."""
    visible = torch.ones(2, 1, 6, 6, dtype=torch.bool).tril()
    visible[1, :, :, :2] = False
    return visible if value is None else torch.zeros(visible.shape).masked_fill(~visible, value)


FORMS = {
    "two axes": ([(5, 8), (7, 8), (7, 3)], {}),
    "three axes": ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], {"is_causal": True}),
    "five axes": ([(2, 3, 2, 5, 8)] * 3, {"attn_mask": torch.arange(75.0).view(3, 1, 5, 5) % 4}),
    "shared queries": ([(1, 1, 5, 8), (2, 3, 7, 8), (2, 1, 7, 8)], {"scale": -0.3}),
    "grouped heads": ([(2, 6, 1, 8), (2, 2, 7, 8), (2, 3, 7, 8)], {"enable_gqa": True}),
    "one causal query": ([(1, 2, 1, 8), (1, 2, 7, 8), (1, 2, 7, 8)], {"is_causal": True}),
    "boolean padding": ([(2, 2, 6, 8)] * 3, {"attn_mask": left_padded(None)}),
    "infinite padding": ([(2, 2, 6, 8)] * 3, {"attn_mask": left_padded(-torch.inf)}),
    "lowest padding": ([(2, 2, 6, 8)] * 3, {"attn_mask": left_padded(torch.finfo().min)}),
    "a mask of keys": ([(2, 2, 6, 8)] * 3, {"attn_mask": (torch.arange(6) < 1)[None]}),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("shapes", "options"), FORMS.values(), ids=FORMS)
def test_each_form_of_a_call_is_read_truly(shapes, options, autocast):
    model = Calls(imported_sdpa)
    with attncheck.watch(model) as seen, torch.autocast("cpu", enabled=autocast):
        model(*(random(*shape) for shape in shapes), **options)
    assert seen.report.passed, seen.report
    assert seen.report.data["watch"]["layers"][0]["dtype"] == ("bf16" if autocast else "f32")


@pytest.mark.parametrize("ignored", ["attn_mask", "is_causal", "scale"])
def test_a_kernel_that_ignores_an_argument_fails(monkeypatch, ignored):
    def sdpa(q, k, v, **_options):
        return imported_sdpa(q, k, v)

    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    options = {"attn_mask": left_padded(None), "is_causal": True, "scale": 0.5}
    model = Calls(lambda x: F.scaled_dot_product_attention(x, x, x, **{ignored: options[ignored]}))
    with attncheck.watch(model) as seen:
        model(random(2, 2, 6, 8))
    assert seen.report.verdict == "fail"


def test_a_stepwise_kernel_claims_eager_and_may_overwrite_its_queries(monkeypatch):
    def sdpa(q, k, v):
        return (q.mul_(0.25) @ k.mT).softmax(-1) @ v

    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    model = Calls(lambda *inputs: F.scaled_dot_product_attention(*inputs))
    with attncheck.watch(model) as claimed, attncheck.watch(model, precision="strict") as named:
        model(*(2 * random(3, 1, 2, 40, 16).bfloat16()))
    assert claimed.report.passed, claimed.report
    assert claimed.report.data["contracts"] == ["eager"]
    assert named.report.verdict == "fail"


class KernelAttention(nn.Identity):
    pass


def written_out(x):
    return F.dropout(torch.einsum("bqd,bkd->bqk", x, x).softmax(-1), 0.0) @ x


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (Calls(lambda x: imported_sdpa(x, x, x, dropout_p=0.5)), "model.eval()"),
        (Calls(written_out), "written out"),
        (KernelAttention(), "it ran without a call"),
        (Calls(lambda x: imported_sdpa(*[x.to("meta")] * 3)), "meta tensor"),
    ],
)
def test_a_call_that_is_not_interpreted_is_listed_and_never_passed(last, reason):
    model = nn.Sequential(Block(), last)
    with attncheck.watch(model) as seen:
        model(random(1, 5, 64))
    assert [(c.module, c.verdict) for c in seen.calls] == [("0", "pass"), ("1", "inconclusive")]
    assert seen.report.verdict == "inconclusive"
    assert reason in seen.report


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_attention_that_is_compiled_is_listed_each_time_it_runs():
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(lambda *inputs: imported_sdpa(*inputs), backend="eager")
    for function, reason in ((compiled, "torch.compile"), (flex_attention, "flex_attention")):
        model = Calls(function)
        with attncheck.watch(model) as seen:
            for _ in range(2):
                model(*random(3, 1, 2, 8, 16))
        assert [call.verdict for call in seen.calls] == ["inconclusive"] * 2
        assert reason in seen.report


def test_seeing_no_call_is_inconclusive_and_other_models_are_not_heard(model):
    with attncheck.watch(nn.Linear(2, 2)) as seen:
        model(random(1, 5, 64))
    assert seen.calls == []
    assert not seen.report
    assert "no attention call was seen" in seen.report


@pytest.mark.parametrize("fast_path", [False, True])
def test_the_layers_of_torch_keep_their_results(request, fast_path):
    torch.backends.mha.set_fastpath_enabled(fast_path)
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), 2).eval()
    inputs = {"src": random(2, 6, 16), "src_key_padding_mask": torch.arange(12).view(2, 6) > 9}
    with torch.no_grad():
        expected = model(**inputs)
        with attncheck.watch(model) as seen:
            assert torch.equal(model(**inputs), expected)
    if fast_path:
        assert [call.verdict for call in seen.calls] == ["inconclusive"] * 2
        assert "set_fastpath_enabled(False)" in seen.report
    else:
        assert [call.module for call in seen.calls] == [f"layers.{i}.self_attn" for i in (0, 1)]
        assert seen.report.passed, seen.report


def test_multihead_attention_is_judged_unless_it_returns_weights():
    model = nn.MultiheadAttention(16, 2)
    with attncheck.watch(model) as seen:
        model(*random(3, 6, 2, 16), need_weights=False)
        model(*random(3, 6, 2, 16))
    assert [call.verdict for call in seen.calls] == ["pass", "inconclusive"]
    assert "need_weights=False" in seen.report


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_all_is_left_as_it_was_after_an_exception(error):
    def fail(_x):
        raise error

    model = nn.Sequential(Block(), Calls(fail))
    before = what_is_patched()
    with pytest.raises(error), attncheck.watch(model) as seen:
        model(random(1, 5, 64))
    assert what_is_patched() == before
    model[0](random(1, 5, 64))
    assert [call.verdict for call in seen.calls] == ["pass"]
    assert seen.report.verdict == "inconclusive"
    assert f"cut short by {error.__name__}" in seen.report


def test_nested_watches_each_hear_a_call_once_by_their_own_names(model):
    before = what_is_patched()
    x = random(1, 5, 64)
    with attncheck.watch(model) as outer:
        with attncheck.watch(model[1]) as inner:
            model(x)
            copy.deepcopy(model)(x)
        model[1].forward(x)
    assert [call.module for call in outer.calls] == ["0", "1", "2", "1"]
    assert [call.module for call in inner.calls] == [""]
    assert what_is_patched() == before


def test_it_hears_another_thread(model):
    with attncheck.watch(model) as seen:
        thread = threading.Thread(target=model, args=(random(1, 5, 64),))
        thread.start()
        thread.join()
    assert [call.verdict for call in seen.calls] == ["pass"] * 3


def test_it_keeps_neither_tensors_nor_the_model():
    def tensors_alive():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model = Block()
    before = tensors_alive()
    with attncheck.watch(model) as seen:
        model(random(1, 5, 64))
        assert tensors_alive() == before
    remembered = weakref.ref(model)
    del model
    assert remembered() is None
    assert seen.report.passed


def heap_in_use():
    class Statistics(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Statistics
    counts = mallinfo2().counts
    mapped, allocated = counts[4], counts[7]
    return mapped + allocated


def test_a_passing_call_leaves_only_its_figures():
    model = Block()
    x = random(1, 32, 64)
    calls = 100
    with attncheck.watch(model) as seen:
        model(x)
        gc.collect()
        before = heap_in_use()
        for _ in range(calls):
            model(x)
        growth = heap_in_use() - before
    assert seen.report.passed
    # Any one of a call's tensors has 8 kB.
    assert growth / calls < 2000


def test_bad_usage_is_refused_before_the_model_runs(model):
    with pytest.raises(TypeError, match="torch.nn.Module"):
        attncheck.watch(imported_sdpa)
    with pytest.raises(TypeError, match="unknown keyword 'contract'"):
        attncheck.watch(model, contract="eager")
    with pytest.raises(ValueError, match="precision contract 'eagre'"):
        attncheck.watch(model, precision="eagre")
    with pytest.raises(ValueError, match="absent"):
        attncheck.watch(model, report="absent/report.json")
