"""Changes made after ``optimize``, and after the first call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as everywhere
from torch.nn.utils import parametrizations, parametrize, prune

import mlpfuse
from tests.hazards.twins import N_IN, N_OUT, WIDTH, Net, Twins, fuse, infer, net, sequential, step, through

SCALE = 1.0


def linears(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def test_train_and_eval(device):
    def build():
        layers = list(sequential())
        return nn.Sequential(*layers[:2], nn.Dropout(0.5), *layers[2:]).eval()

    twins = Twins(device, build)
    for training in (True, False, True, False):
        twins.change(lambda model, training=training: model.train(training))
        twins.agree_always(fused=None if training else True)
    twins.change(lambda model: model[2].train())
    twins.agree_always(fused=None)


def test_a_branch_on_the_training_flag(device):
    twins = Twins(device, net(lambda self, x: self.chain(x) * (2 if self.training else 3)))
    twins.change(nn.Module.eval)
    twins.agree_always()


def test_casts(either):
    either.change(nn.Module.double)
    either.agree_always(either.x.double(), fused=False)
    either.change(nn.Module.half)
    either.agree_always(either.x.half())
    either.change(lambda model: model.to(torch.float32))
    either.agree_always()


@pytest.mark.gpu
def test_moves_between_devices(either):
    either.change(nn.Module.cpu)
    either.agree_always(either.x.cpu(), fused=False)
    either.fail_alike(infer, either.x)
    either.change(nn.Module.cuda)
    either.agree_always()


def test_freezing(twins):
    twins.change(lambda model: model.first.requires_grad_(False))
    assert twins.agree()["first.weight"] is None
    twins.change(lambda model: model.requires_grad_(False))
    twins.agree()
    assert not twins.agree(lambda model, x: model(x)).requires_grad
    twins.change(lambda model: model.requires_grad_(True))
    twins.agree()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.update = nn.Parameter(torch.randn_like(base.weight))

    def forward(self, x):
        return self.base(x) + x @ self.update.T


def put(model, old, new):
    for name, child in list(model.named_children()):
        if child is old:
            setattr(model, name, new.to(next(model.parameters()).device))


LAYER_CHANGES = {
    "replaced": lambda model, layer: put(model, layer, nn.Linear(WIDTH, WIDTH)),
    "made-identity": lambda model, layer: put(model, layer, nn.Identity()),
    "wrapped": lambda model, layer: put(model, layer, LowRank(layer)),
    "bias-removed": lambda model, layer: setattr(layer, "bias", None),
    "new-weight": lambda model, layer: setattr(layer, "weight", nn.Parameter(torch.randn_like(layer.weight))),
    "own-forward": lambda model, layer: setattr(layer, "forward", lambda x: -F.linear(x, layer.weight)),
    "pruned": lambda model, layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrized": lambda model, layer: parametrize.register_parametrization(layer, "weight", Doubled()),
    "spectral-norm": lambda model, layer: parametrizations.spectral_norm(layer),
}


@pytest.mark.parametrize("change", LAYER_CHANGES)
def test_a_layer_changes(either, change):
    either.change(lambda model: LAYER_CHANGES[change](model, linears(model)[1]))
    either.agree_always(fused=True if change in ("replaced", "new-weight") else None)


def test_pruning_made_permanent_is_fused_again(twins):
    twins.change(lambda model: prune.l1_unstructured(model.middle, "weight", 0.5))
    twins.agree(fused=None)
    twins.change(lambda model: prune.remove(model.middle, "weight"))
    twins.agree()


def test_layers_are_resized_in_place(twins):
    def shrink(model):
        model.last.weight.data, model.last.bias.data = model.last.weight.data[:2], model.last.bias.data[:2]

    twins.change(shrink)
    assert twins.agree(infer, fused=None).shape[-1] == 2


def test_an_activation_is_replaced_or_retuned(twins):
    twins.change(lambda model: setattr(model, "act", nn.LeakyReLU(0.1)))
    twins.agree(infer)
    twins.change(lambda model: setattr(model.act, "negative_slope", 0.5))
    twins.agree(infer)
    twins.change(lambda model: setattr(model, "act", nn.Softmax(-1)))
    twins.agree(infer, fused=None)


def test_lora_through_peft(twins):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(3)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["middle"], init_lora_weights=False))

    twins.replace(adapt)
    twins.agree_always(fused=None)
    twins.replace(lambda model: model.merge_and_unload())
    twins.agree(infer)


class Configured(Net):
    def __init__(self):
        super().__init__()
        self.gain, self.flip, self.options, self.gains = 1.0, False, {"inner": {"gain": 1.0}}, [1.0]
        self.offset = torch.zeros(())

    def forward(self, x):
        y = self.chain(x) * (self.gain * self.options["inner"]["gain"] * sum(self.gains) * SCALE)
        return (-y if self.flip else y) + self.offset


VALUE_CHANGES = {
    "attribute": lambda model: setattr(model, "gain", 3.0),
    "flag": lambda model: setattr(model, "flip", True),
    "dict-entry": lambda model: model.options["inner"].update(gain=3.0),
    "list-entry": lambda model: model.gains.__setitem__(0, 3.0),
    "list-length": lambda model: model.gains.append(3.0),
    "tensor": lambda model: setattr(model, "offset", torch.ones(())),
    "tensor-in-place": lambda model: model.offset.add_(1),
    "method": lambda model: setattr(model, "chain", lambda x: -Net.chain(model, x)),
}


@pytest.mark.parametrize("change", VALUE_CHANGES)
def test_a_value_that_forward_reads_changes(device, change):
    twins = Twins(device, Configured, run=infer)
    before = infer(twins.plain, twins.x)
    twins.change(VALUE_CHANGES[change])
    assert not torch.allclose(twins.agree(infer, fused=None), before)


def test_a_global_changes(device, monkeypatch):
    twins = Twins(device, Configured, run=infer)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    twins.agree(infer)


def test_a_value_that_changes_at_every_call(device):
    twins = Twins(device, Configured, run=infer)
    for gain in range(40):
        twins.change(lambda model, gain=gain: setattr(model, "gain", gain + 0.5))
        twins.agree(infer, fused=None)


HOOKS = {
    "forward_hook": lambda module, args, out: out * 2,
    "forward_pre_hook": lambda module, args: (args[0] + 1,),
    "full_backward_hook": lambda module, grads, _: (grads[0] * 3,),
    "full_backward_pre_hook": lambda module, grads: (grads[0] * 5,),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("place", ["0.middle", "0.act", "0", "1", "1.2", "", "everywhere"])
def test_hooks(device, kind, place):
    def build():
        return nn.Sequential(Net(), nn.Sequential(nn.ConstantPad1d((0, N_IN - N_OUT), 1.0), *sequential()))

    twins, handles = Twins(device, build), []
    try:
        if place == "everywhere":
            handles.append(getattr(everywhere, f"register_module_{kind}")(HOOKS[kind]))
        else:
            for model in (twins.plain, twins.model):
                handles.append(getattr(model.get_submodule(place), f"register_{kind}")(HOOKS[kind]))
        twins.agree(fused=None if place == "everywhere" else True)
    finally:
        for handle in handles:
            handle.remove()
    twins.agree(infer)


def test_a_hook_fires_once_a_call_and_tensor_hooks_run(twins):
    calls = []
    twins.model.register_forward_hook(lambda *_: calls.append("root"))
    twins.model.middle.register_forward_hook(lambda *_: calls.append("layer"))
    twins.change(lambda model: model.last.weight.register_hook(lambda grad: grad * 2))
    twins.agree(fused=None)
    assert calls == ["layer", "root"]


@pytest.mark.parametrize("fused_optimizer", [False, True])
def test_an_optimizer_built_before_optimize(device, fused_optimizer):
    plain = Net().to(device)
    model = copy.deepcopy(plain)
    optimizers = {
        one: torch.optim.Adam(one.parameters(), 0.01, fused=fused_optimizer) for one in (plain, model)
    }
    twins = Twins(device, Net)
    twins.plain, twins.model = plain, fuse(model)
    for _ in range(2):
        twins.agree(tolerance=1e-4)
        twins.change(lambda one: optimizers[one].step())
        twins.agree(infer, tolerance=1e-4)


WEIGHT_CHANGES = {
    "data-in-place": lambda model: [param.data.mul_(2) for param in model.parameters()],
    "data-replaced": lambda model: [setattr(param, "data", param.data * 2) for param in model.parameters()],
    "loaded": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "assigned": lambda model: model.load_state_dict(
        {k: v * 2 for k, v in model.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_weights_change(either, change):
    either.agree(infer)
    either.change(WEIGHT_CHANGES[change])
    either.agree_always()


def test_an_optional_argument(device):
    def forward(self, x, shift=None, *, gain=1.0):
        return self.chain(x if shift is None else x + shift) * gain

    twins = Twins(device, net(forward))
    twins.agree(through(lambda model, x: model(x, x.flip(0))))
    twins.agree()
    twins.agree(through(lambda model, x: model(x=x, gain=2.0)))
    twins.agree(through(lambda model, x: model(x, shift=None)))
    twins.fail_alike(lambda model, x: model(x, unknown=1), twins.x)


def test_optimize_twice_and_restore(either):
    assert fuse(either.model) is either.model
    either.agree()
    mlpfuse.restore(either.model)
    assert type(either.model) is type(either.plain)
    either.agree(fused=False)
    fuse(either.model)
    either.agree()


@pytest.mark.parametrize("order", [("0", ""), ("", "0")])
def test_optimize_a_part_and_the_whole(device, order):
    twins = Twins(device, lambda: nn.Sequential(Net(), nn.Flatten()))
    twins.model = copy.deepcopy(twins.plain)
    for name in order:
        fuse(twins.model.get_submodule(name))
        twins.agree()
    twins.agree(lambda model, x: step(model[0], x))
    mlpfuse.restore(twins.model)
    twins.agree(fused=False)
