"""Saving beside a real training step, and restoring onto its device: the GPU if there is one, or else the CPU."""

import itertools
import math
import statistics
import time

import flashpack.deserialization
import harness
import safetensors.torch
import states
import torch
import torch.distributed.checkpoint as dcp
from bench_runs import cached_stager
from fastsafetensors import fastsafe_open
from harness import US

import tensorkeep as tk

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"


def with_an_optimizer(folder):
    width, batch = 2048, 8192 if ON_GPU else 128
    layers = [torch.nn.Linear(width, width, device=DEVICE) for _ in range(max(1, round(24 * harness.SCALE)))]
    model, data = torch.nn.Sequential(*layers), torch.randn(batch, width, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    state, numbers = {"model": model, "optimizer": optimizer}, itertools.count(1)

    def train(steps):
        for _ in range(steps):
            model(data).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        data.sum().item()  # waits for the device

    def timed(start_saving):
        start = time.perf_counter()
        wait = start_saving()
        held = time.perf_counter() - start
        train(steps)
        wait()
        return held, time.perf_counter() - start

    def with_dcp(**options):
        plain = {name: part.state_dict() for name, part in state.items()}
        return dcp.async_save(plain, checkpoint_id=folder / "dcp", no_dist=True, **options).result

    steps = 2
    train(steps)
    steps = math.ceil(2 * steps / timed(lambda: bool)[1])  # about two seconds
    stager = cached_stager({name: part.state_dict() for name, part in state.items()})
    with tk.Run(folder / "a", keep_last=1) as plain, tk.Run(folder / "b", keep_last=1, overlap=True) as overlap:
        contenders = {
            "alone": lambda: bool,
            "by default": lambda: plain.save(next(numbers), state).result,
            "with overlap=True": lambda: overlap.save(next(numbers), state).result,
            "DCP": with_dcp,
            "DCP, cached stager": lambda: with_dcp(async_stager=stager),
        }
        turns = [{name: timed(each) for name, each in contenders.items()} for _ in range(harness.REPEATS + 1)][1:]
    size = f"{3 * 4 * sum(p.numel() for p in model.parameters()) / 1e9:.1f} GB with AdamW on {DEVICE}"
    for column, work in enumerate(("caller held", "training time lost")):
        cost = {name: statistics.median(t[name][column] - t["alone"][column] for t in turns) for name in contenders}
        for mode in ("by default", "with overlap=True")[: 1 + ON_GPU]:  # on the CPU they are the same
            peers = {name: cost[name] for name in ("DCP", "DCP, cached stager")}
            harness.report(f"{size}: {work}, {mode}", {US: cost[mode], **peers})


def restoring(folder):
    state = {name: tensor.to(DEVICE) for name, tensor in states.transformer().items()}
    single, packed = str(folder / "a.safetensors"), str(folder / "a.flashpack")
    tk.save(folder / "native", state)
    safetensors.torch.save_file(state, single)
    flashpack.pack_to_file(state, packed, None)

    def deliver(pairs):
        for name, tensor in pairs:
            state[name].copy_(tensor)

    def from_fastsafetensors():
        with fastsafe_open([single], device=DEVICE, nogds=True) as file:
            deliver((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118 (it is no dict)

    def from_instanttensor():
        import instanttensor

        with instanttensor.safe_open(single, framework="pt", device=DEVICE) as file:
            deliver(file.tensors())

    def from_flashpack():
        storage, metadata = flashpack.deserialization.read_flashpack_file(packed, DEVICE)
        deliver(flashpack.deserialization.iterate_from_flash_tensor(storage, metadata))

    restores = {
        US: lambda: tk.restore(folder / "native", state),
        "fastsafetensors": from_fastsafetensors,
        "FlashPack": from_flashpack,
    } | ({"InstantTensor": from_instanttensor} if ON_GPU else {})
    finish = torch.cuda.synchronize if ON_GPU else bool
    contenders = {name: lambda each=each: (each(), finish()) for name, each in restores.items()}
    paths = dict.fromkeys(restores, single) | {US: folder / "native", "FlashPack": packed}
    for cache, make in (("cold", harness.make_cold), ("warm", harness.make_warm)):
        harness.compare(f"1.6 GB: restore to {DEVICE}, {cache}", contenders, lambda name, make=make: make(paths[name]))


if __name__ == "__main__":
    harness.heading("On the training device")
    for part in (with_an_optimizer, restoring):
        with harness.scratch() as scratch:
            part(scratch)
