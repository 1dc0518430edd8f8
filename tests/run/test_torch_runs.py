"""Runs in PyTorch, on the CPU and, where there is one, on a GPU."""

import copy
import threading

import pytest
import torch
from support import assert_same
from torch import nn

import tensorkeep as tk
from tensorkeep.transfer.staging import Stage

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def make(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.5)).to(device)
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "scaler": scaler}


def backward(state):
    state["optimizer"].zero_grad()
    loss = state["model"](torch.randn(8, 64, device=state["model"][0].weight.device)).square().mean()
    state["scaler"].scale(loss).backward()
    return loss


def update(state):
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()


def snapshot(state):
    return copy.deepcopy({name: part.state_dict() for name, part in state.items()})


@devices
@pytest.mark.parametrize("overlap", [False, True])
def test_saving_and_resuming_leave_training_as_it_would_have_been(tmp_path, device, overlap):
    torch.manual_seed(0)
    plain = make(device)
    for _ in range(7):
        backward(plain)
        update(plain)
    for seed, total in ((0, 3), (1, 7)):
        torch.manual_seed(seed)
        state = make(device)
        with tk.Run(tmp_path, every=1, overlap=overlap) as run:
            for _ in run.steps(total, state):
                run.log(loss=backward(state))
                update(state)
    assert_same(snapshot(state), snapshot(plain))


def test_log_reads_a_tensor_only_if_its_step_is_saved(tmp_path):
    reads = []

    class Watched(torch.Tensor):
        def item(self):
            reads.append(1)
            return super().item()

    with tk.Run(tmp_path, every=5) as run:
        for step in run.steps(10, {}):
            run.log(loss=(loss := torch.tensor(step + 0.0).as_subclass(Watched)))
            loss.zero_()
        assert [step.metrics["loss"] for step in run.history()] == [4, 9]
    assert len(reads) == 2


@pytest.fixture
def slow_copies(monkeypatch):
    """Holds the background copy back until it is set."""
    event, capture = threading.Event(), Stage.capture

    def held(self, tensors):
        if threading.current_thread() is not threading.main_thread():
            event.wait(30)
        capture(self, tensors)

    monkeypatch.setattr(Stage, "capture", held)
    monkeypatch.setattr(
        "tensorkeep.frameworks.torch.overlap._is_worth_waiting_for", lambda value: True
    )  # on the CPU too
    return event


@devices
def test_with_overlap_the_next_pass_runs_beside_the_copy_and_the_optimizer_waits(tmp_path, device, slow_copies):
    state = make(device)
    backward(state)
    update(state)
    expected = snapshot(state)
    with tk.Run(tmp_path, overlap=True) as run:
        run.save(1, state)
        backward(state)  # which changes the batch-norm buffers
        threading.Timer(0.2, slow_copies.set).start()
        update(state)
        assert slow_copies.is_set()
    assert_same(tk.load(tmp_path), expected)


@devices
def test_with_overlap_a_change_outside_the_optimizer_fails_the_save(tmp_path, device, slow_copies):
    state = make(device)
    with pytest.raises(tk.ConflictError, match="overlap=False"), tk.Run(tmp_path, overlap=True) as run:
        run.save(1, state)
        nn.init.zeros_(state["model"][0].weight)
        slow_copies.set()
    assert not tk.exists(tmp_path)


def test_the_copying_path_that_devices_take_is_right_for_every_layout():
    from tensorkeep import transfer
    from tensorkeep.frameworks.torch.memory import CopiedTensor
    from tensorkeep.tensor import NUMPY

    source = torch.randn(1500, 30, 50).bfloat16().permute(1, 2, 0)
    tk.save("memory://copied", {"w": CopiedTensor(source, NUMPY)})
    for target in (torch.zeros(30, 50, 1500), torch.zeros_like(source)):
        transfer.fill([(tk.open("memory://copied")["w"], CopiedTensor(target, NUMPY))])
        assert torch.equal(target, source.to(target.dtype))


@needs_gpu
@pytest.mark.parametrize("save", [tk.save, lambda *arguments: tk.save_async(*arguments).result()])
def test_copies_are_ordered_with_the_callers_stream(tmp_path, save):
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = torch.zeros(1 << 24, device="cuda")
        torch.cuda._sleep(1 << 28)
        weights += 1
        save(tmp_path, {"w": weights, "t": weights.view(4096, -1).T})
        torch.cuda._sleep(1 << 28)
        weights.zero_()
        tk.restore(tmp_path, weights, select="w")
        assert weights.all()
    assert tk.load(tmp_path)["t"].is_cpu and tk.load(tmp_path)["t"].all()
    assert tk.load(tmp_path, device="saved")["w"].is_cuda


def test_lightning_saves_prunes_and_resumes_through_the_plug_in(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tensorkeep.integrations.lightning import TensorkeepIO

    class Model(lightning.LightningModule):
        def __init__(self, width=4):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def fit(folder, epochs, resume=None):
        torch.manual_seed(0)
        model, keeper = Model(), ModelCheckpoint(tmp_path / folder, monitor="loss", save_last=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=epochs, plugins=[TensorkeepIO()], callbacks=[keeper], **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.eye(4), batch_size=2), ckpt_path=resume)
        return model.state_dict()

    fit("broken", 2)
    assert_same(fit("broken", 4, resume="last"), fit("unbroken", 4))
    assert len(list((tmp_path / "broken").iterdir())) == 2
    assert tk.open(tmp_path / "broken" / "last.ckpt").format == "native"
