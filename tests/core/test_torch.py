"""PyTorch tensors, modules and optimizers."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support import assert_same, bits, python
from torch import nn

import tensorkeep as tk
from tensorkeep.frameworks.torch.memory import TO_NUMPY


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, 10, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.randn(2))

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6)).float().square().mean().backward()
    optimizer.step()


def training(make=torch.optim.AdamW, steps=0, model=None):
    model = model or Net()
    optimizer = make(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    for _ in range(steps):
        step(model, optimizer)
        scheduler.step()
    return {"optimizer": optimizer, "model": model, "scheduler": scheduler}


def snapshot(state):
    return copy.deepcopy({name: part.state_dict() for name, part in state.items()})


def test_every_dtype_and_view(path):
    raw = torch.randint(0, 2, (3, 32), dtype=torch.uint8)
    big, waves = torch.randn(1200, 1000), torch.randn(700, 900, dtype=torch.complex64)
    state = [raw.clone().view(dtype) for dtype in TO_NUMPY]
    state += [big.T, big[5:9], big[::2, 3], big[0].expand(3, -1), torch.tensor(1.5), torch.empty(0, 2), torch.empty(0)]
    state += [waves, waves.conj(), waves.conj().T, waves.conj().imag, big.view(10, 10, 120, 100).permute(0, 3, 1, 2)]
    state += [nn.Parameter(torch.ones(2)), torch.bfloat16, torch.device("cuda:1"), torch.Size([1, 2])]
    tk.save(path, state)
    assert_same(tk.load(path), state)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized(path):
    dense = torch.tensor([[0.0, 1], [2, 0]])
    state = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((1, 1))]
    state += [
        torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
        torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
    ]
    tk.save(path, state)
    for got, expected in zip(tk.load(path), state):
        assert (got.layout, got.dtype) == (expected.layout, expected.dtype)
        assert torch.equal(got.to_dense(), expected.to_dense())


def test_saving_leaves_tensors_as_they_were(path):
    tensor = torch.ones(4)
    tk.save(path, tensor)
    tensor.untyped_storage().resize_(64)  # `.numpy()` would have forbidden this
    assert tensor._version == 0


def test_frameworks_read_each_other(path):
    tk.save(path, {"torch": torch.ones(2, dtype=torch.bfloat16), "numpy": np.ones(2), "text": np.array(["a"])})
    assert [type(value) for value in tk.load(path).values()] == [torch.Tensor, np.ndarray, np.ndarray]
    assert [type(value) for value in tk.load(path, framework="torch").values()] == [torch.Tensor] * 2 + [np.ndarray]
    assert tk.load(path, framework="numpy")["torch"].dtype.name == "bfloat16"
    code = (
        "import sys; sys.modules['torch'] = None; import tensorkeep as tk; print(type(tk.load(sys.argv[1])['torch']))"
    )
    assert "ndarray" in python(code, path).stdout


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Adagrad, torch.optim.SGD])
@pytest.mark.parametrize("used", [0, 1])
def test_training_goes_on_exactly(path, make, used):
    original, restored = training(make, 2), training(make, used)
    tk.save(path, original)
    built = tk.load(path, like=restored)
    tk.restore(path, restored)
    for state in (restored, built):
        assert_same(snapshot(state), snapshot(original))
        assert state["model"].head.weight is state["model"].embed.weight
    for state in (original, restored, built):
        step(state["model"], state["optimizer"])
    assert_same(snapshot(restored), snapshot(original))
    assert_same(snapshot(built), snapshot(original))


def test_what_load_returns_suits_load_state_dict(path):
    original, other = training(steps=1), training()
    tk.save(path, original)
    loaded = tk.load(path)
    assert_same(loaded, snapshot(original))
    assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]
    for name, part in other.items():
        part.load_state_dict(loaded[name])


def test_absent_optimizer_state_stays_absent(path):
    tk.save(path, training())
    used = training(steps=1)
    tk.restore(path, used)
    assert not used["optimizer"].state


def test_optimizer_state_follows_parameters_by_name(path):
    original, model = training(steps=1), Net()
    backwards = torch.optim.AdamW(list(model.parameters())[::-1])
    tk.save(path, original)
    tk.restore(path, {"model": model, "optimizer": backwards}, exclude="scheduler")
    for ours, theirs in zip(model.parameters(), original["model"].parameters()):
        assert_same(dict(backwards.state.get(ours, {})), dict(original["optimizer"].state.get(theirs, {})))


def test_wide_moments_of_narrow_weights_are_not_rounded(path):
    original = training(steps=1)
    original["model"].bfloat16()
    restored = training(model=Net().bfloat16())
    tk.save(path, original)
    tk.restore(path, restored)
    assert_same(snapshot(restored), snapshot(original))


@pytest.mark.parametrize("other", [lambda: training(torch.optim.SGD), lambda: training(model=Net(5))])
def test_another_optimizer_is_refused_untouched(path, other):
    tk.save(path, training(steps=1))
    state = other()
    with pytest.raises(tk.MismatchError, match="optimizer"):
        tk.restore(path, state["optimizer"], select="optimizer")
    assert not state["optimizer"].state


def wrapped():
    model = Net()
    model.body = torch.compile(model.body, backend="eager")
    return torch.compile(nn.DataParallel(model), backend="eager")


def values(model):
    return [bits(value) for value in model.state_dict().values()]


@pytest.mark.parametrize("source", [Net, wrapped])
@pytest.mark.parametrize("target", [Net, wrapped])
@pytest.mark.parametrize("as_dict", [False, True])
def test_wrappers_never_matter(path, source, target, as_dict):
    source, target = source(), target()
    tk.save(path, source.state_dict() if as_dict else source)
    tk.restore(path, target)
    assert values(target) == values(source)
    assert list(tk.load(path)) == list((source if as_dict else Net()).state_dict())


def test_a_real_child_named_module_is_no_wrapper(path):
    def make():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    source, target = make(), make()
    tk.save(path, nn.DataParallel(source).state_dict())
    tk.restore(path, target)
    assert values(target) == values(source)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_one_name_of_a_tie_is_enough_even_on_the_meta_device(path, device):
    original = training(steps=1)
    tk.save(path, original, exclude="model/embed.weight")
    with torch.device(device):
        state = training()
    tk.restore(path, state)
    assert state["model"].head.weight is state["model"].embed.weight
    for each in (original, state):
        step(each["model"], each["optimizer"])
    assert_same(snapshot(state), snapshot(original))


def test_meta_tensors_cannot_be_saved_and_those_left_over_are_reported(path):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.register_buffer("cache", torch.ones(1), persistent=False)
    with pytest.raises(tk.UnsupportedError, match="'weight'.*no values"):
        tk.save(path, model)
    tk.save(path, nn.Linear(2, 2))
    with pytest.warns(tk.CheckpointWarning, match="'cache'"):
        tk.restore(path, model)


def test_lazy_modules_take_their_shape(path):
    source, target = nn.Linear(3, 2), nn.LazyLinear(2)
    tk.save(path, source)
    tk.restore(path, target)
    assert values(target) == values(source)


class WithExtra(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_and_post_hooks(path):
    source, target, calls = WithExtra(2, 2), WithExtra(2, 2), []
    source.note = {"scale": torch.ones(3), "name": "x"}
    target.register_load_state_dict_post_hook(lambda module, keys: calls.append(module.weight.sum().item()))
    tk.save(path, source)
    tk.restore(path, target)
    assert_same(target.note, source.note)
    assert calls == [source.weight.sum().item()]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_pre_hooks_can_migrate_old_keys(path, device):
    def migrate(module, state, prefix, *_):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").T

    model = nn.Sequential(nn.Linear(3, 2, device=device))
    model[0].register_load_state_dict_pre_hook(migrate)
    kernel = torch.randn(3, 2)
    tk.save(path, {"0.kernel": kernel, "0.bias": torch.ones(2), "0.junk": torch.ones(1)})
    with pytest.raises(tk.MismatchError, match="Unexpected in the checkpoint: '0.junk'\n"):
        tk.restore(path, model)
    tk.restore(path, model, exclude="*junk")
    assert torch.equal(model[0].weight, kernel.T) and model[0].bias.tolist() == [1, 1]


def test_parametrized_and_channels_last_modules(path):
    def make():
        with warnings.catch_warnings(action="ignore"):
            layers = nn.utils.spectral_norm(nn.Linear(3, 3)), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        return nn.Sequential(*layers, nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last))

    source, target = make(), make()
    tk.save(path, source)
    tk.restore(path, target)
    assert values(target) == values(source)


def test_autograd_learns_of_the_overwrite(path):
    weight = torch.ones(2, requires_grad=True)
    tk.save(path, weight)
    loss = weight.square().sum()
    tk.restore(path, weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_generators(path):
    source, target = torch.Generator().manual_seed(1), torch.Generator()
    tk.save(path, source)
    tk.restore(path, target)
    assert len({torch.rand(1, generator=each).item() for each in (source, target, tk.load(path))}) == 1


def test_distilgpt2_with_adamw_is_restored_bit_for_bit(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    except OSError:
        pytest.skip("huggingface.co cannot be reached")
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    state["optimizer"].step()
    tk.save(tmp_path / "gpt", state)

    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("distilbert/distilgpt2"))
    fresh = {"model": blank, "optimizer": torch.optim.AdamW(blank.parameters())}
    tk.restore(tmp_path / "gpt", fresh)
    for name in state:
        assert_same(fresh[name].state_dict(), state[name].state_dict())


def test_optimizer_state_of_any_form_is_kept_as_it_was(path):
    def make():
        return torch.optim.SGD([nn.Parameter(torch.ones(2, dtype=torch.bfloat16))], lr=torch.tensor(0.1))

    source, target = make(), make()
    source.state[source.param_groups[0]["params"][0]] = {
        "q": [torch.tensor([1.001]), torch.tensor([2**24 + 1])],
        "side": "left",
    }
    source.param_groups[0]["lr"].fill_(0.5)
    rate = target.param_groups[0]["lr"]
    tk.save(path, source)
    tk.restore(path, target)
    assert_same(target.state_dict(), source.state_dict())
    assert target.param_groups[0]["lr"] is rate


def test_optimizer_state_follows_a_renamed_layer(path):
    def make(*names):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source, target = make("a", "b"), make("a", "b")
    source["model"]["a"].weight.sum().backward()
    source["optimizer"].step()
    tk.save(path, source)
    tk.restore(path, target, rename={"model/a.*": "model/b.*", "model/b.*": "model/a.*"})
    assert [parameter is target["model"]["b"].weight for parameter in target["optimizer"].state] == [True]


def test_like_builds_an_optimizer_on_the_parameter_that_it_builds(path):
    weight = nn.Parameter(torch.ones(2))
    tk.save(path, state := {"optimizer": torch.optim.SGD([weight]), "weight": weight})
    built = tk.load(path, like=state)
    assert built["optimizer"].param_groups[0]["params"][0] is built["weight"] is not weight


def test_a_child_that_makes_its_own_state_dict_is_restored(path):
    class Cloning(nn.Linear):
        def state_dict(self, destination=None, prefix="", keep_vars=False):
            destination.update({prefix + name: value.detach().clone() for name, value in self.named_parameters()})

    source, target = nn.Sequential(Cloning(2, 2)), nn.Sequential(Cloning(2, 2))
    tk.save(path, source)
    tk.restore(path, target)
    assert values(target) == values(source)


def test_another_scheduler_and_untied_weights_for_a_tied_meta_model_are_refused(path):
    optimizer, untied = training()["optimizer"], Net()
    untied.head.weight = nn.Parameter(torch.ones(10, 4))
    tk.save(path, {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "model": untied})
    with pytest.raises(tk.MismatchError, match="CosineAnnealingLR"):
        tk.restore(path, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), select="scheduler")
    with torch.device("meta"):
        tied = Net()
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.restore(path, tied, select="model")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_like_gives_a_working_lbfgs_and_refuses_a_scripted_module(path):
    model = nn.Linear(2, 1)
    tk.save(path, state := {"model": model, "optimizer": torch.optim.LBFGS(model.parameters())})
    built = tk.load(path, like=state)
    assert built["optimizer"]._params[0] is built["model"].weight
    with pytest.raises(tk.UsageError, match="TorchScript"):
        tk.load(path, select="model", like=torch.jit.script(model))
