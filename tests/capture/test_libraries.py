"""Models of other libraries, as installed. Those that are absent are skipped."""

import abc
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlpfuse
from mlpfuse.capture.tracer import reach
from tests.capture.helpers import fused_calls, outcome, reasons
from tests.capture.test_zoo import PAGE
from tests.hazards.twins import N_IN, Twins, infer

need = partial(pytest.importorskip, exc_type=ImportError)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


def _text(kind, **config):
    library = need("transformers")
    model = library.AutoModel.from_config(library.AutoConfig.for_model(kind, **SMALL, **config))
    return model.encoder if kind in ("t5", "bart") else model, [torch.randint(3, 50, (2, 6))]


def _image(kind, **config):
    return need("timm").create_model(kind, img_size=32, **config), [torch.randn(1, 3, 32, 32)]


def _rows(model):
    return model, [torch.randn(4, 8)]


def _edges():
    return [torch.randn(10, 8), torch.randint(10, (2, 20))]


class _Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


class _Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, t, y):
        return self.second(torch.tanh(self.first(y * t)))


def _ode():
    solve = partial(need("torchdiffeq").odeint, t=torch.tensor([0.0, 0.2]), method="rk4")
    return _rows(_Around(_Slope(), solve))


def _policy():
    box = need("gymnasium").spaces.Box
    policies = need("stable_baselines3.common.policies")
    return _rows(policies.ActorCriticPolicy(box(-1, 1, (8,)), box(-1, 1, (2,)), lambda _: 1e-3))


def _flow():
    flow = need("zuko").flows.MAF(8, transforms=1, hidden_features=(16, 16))
    return _rows(_Around(flow, lambda inner, x: inner().log_prob(x)))


def _interaction():
    block = need("torch_geometric.nn.models.schnet").InteractionBlock(8, 5, 16, 3.0)
    return block, [*_edges(), torch.rand(20), torch.randn(20, 5)]


MODELS = {
    "BERT": lambda: _text("bert", intermediate_size=64),
    "GPT-2": lambda: _text("gpt2", bos_token_id=0, eos_token_id=0),
    "GPT-NeoX": lambda: _text("gpt_neox", intermediate_size=64),
    "OPT": lambda: _text("opt", ffn_dim=64, word_embed_proj_dim=32),
    "T5 encoder": lambda: _text("t5", d_ff=64),
    "T5 v1.1 encoder": lambda: _text("t5", d_ff=64, feed_forward_proj="gated-gelu"),
    "BART encoder": lambda: _text("bart", encoder_ffn_dim=64, decoder_layers=0),
    "Llama": lambda: _text("llama", intermediate_size=64),
    "Gemma": lambda: _text("gemma", intermediate_size=64, head_dim=16, num_key_value_heads=2),
    "ViT": lambda: _image("vit_tiny_patch16_224", depth=2),
    "Swin": lambda: _image("swin_tiny_patch4_window7_224", depths=(1, 1), num_heads=(2, 2), window_size=4),
    "ops.MLP": lambda: _rows(need("torchvision").ops.MLP(8, [16, 16, 4], dropout=0.1)),
    "GIN": lambda: (need("torch_geometric.nn").GIN(8, 16, 2), _edges()),
    "SchNet block": _interaction,
    "FullyConnectedNet": lambda: _rows(need("e3nn.nn").FullyConnectedNet([8, 32, 32, 4], F.silu)),
    "odeint": _ode,
    "ActorCriticPolicy": _policy,
    "MAF": _flow,
    "tabular MLP": lambda: _rows(
        need("rtdl_revisiting_models").MLP(d_in=8, d_out=2, n_blocks=2, d_block=16, dropout=0.1)
    ),
    "TimestepEmbedding": lambda: _rows(need("diffusers.models.embeddings").TimestepEmbedding(8, 16)),
    "SirenNet": lambda: _rows(need("siren_pytorch").SirenNet(8, 16, 3, 2)),
}
OBSTACLES = {"BART encoder": "forward depends on"}


@pytest.mark.usefixtures("reference")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_is_unchanged_and_fused_as_the_docs_say(name):
    model, args = MODELS[name]()
    expected = {training: outcome(model.train(training), args) for training in (True, False)}
    for training in expected:
        mlpfuse.optimize(model.train(training), force=True)
        torch.testing.assert_close(outcome(model, args), expected[training], rtol=1e-3, atol=1e-4)
    published = re.search(rf"\| {re.escape(name)} \|[^|]*\| (\d+) \|", PAGE.read_text())
    assert len(fused_calls(model)) == int(published[1])
    assert OBSTACLES.get(name, "") in reasons(model)


def test_all_that_follows_berts_attention_runs_as_one_block(device):
    model, (ids,) = _text("bert", intermediate_size=64)
    model, ids = model.eval().to(device), ids.to(device)
    expected = outcome(model, [ids])
    torch.testing.assert_close(
        outcome(mlpfuse.optimize(model, force=True), [ids]), expected, rtol=1e-3, atol=1e-4
    )
    parts = ("attention.output", "intermediate", "output")
    assert set(fused_calls(model)) == {
        tuple(f"encoder.layer.{at}.{part}.dense" for part in parts) for at in (0, 1)
    }


def test_what_attention_can_reach_does_not_grow_with_the_process():
    model, _ = _text("bert", intermediate_size=64)
    reached = {}
    assert not reach.extend(reached, [model.encoder.layer[0].attention.self])
    assert id(model.config) in reached and len(reached) < 5000


def test_an_abstract_class_does_not_reach_what_isinstance_was_asked_about():
    abstract, other = abc.ABCMeta("Abstract", (), {"__module__": __name__}), type("Other", (), {})
    assert not isinstance(other(), abstract)
    reached = {}
    reach.extend(reached, [abstract])
    assert id(abstract) in reached and id(other) not in reached


def test_the_gated_feed_forward_of_t5_runs_as_one_block(device):
    t5 = need("transformers.models.t5.modeling_t5")
    config = t5.T5Config(d_model=N_IN, d_ff=16, feed_forward_proj="gated-gelu")
    pair = Twins(device, lambda: t5.T5DenseGatedActDense(config))
    pair.change(nn.Module.eval)
    pair.agree(infer)
    assert set(fused_calls(pair.model)) == {("wi_0", "wi_1", "wo")}
    # As transformers loads it in fp16. The cast before the last layer then does something.
    pair.change(lambda model: model.half().wo.float())
    pair.agree(infer, pair.x.half(), fused=None, tolerance=4e-3)
