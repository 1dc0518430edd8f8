"""compress=True on the real weights of HuggingFaceTB/SmolLM2-135M-Instruct, beside ZipNN."""

import harness
import torch
from harness import US
from huggingface_hub import hf_hub_download
from zipnn import ZipNN

import tensorkeep as tk
from tensorkeep.transfer.workers import CORES


def run(label, state, folder):
    flat = torch.cat([tensor.reshape(-1) for tensor in state.values()])
    paths, nbytes = {US: folder / "ours", "ZipNN": folder / "theirs"}, flat.nbytes
    coder = ZipNN(input_format="byte", bytearray_dtype=str(flat.dtype).removeprefix("torch."), threads=CORES)
    data = {}

    def before_saving(name):
        harness.remove(paths[name])
        data["raw"] = bytearray(flat.view(torch.uint8).numpy())  # ZipNN overwrites its input

    def with_zipnn():
        paths["ZipNN"].write_bytes(coder.compress(data["raw"]))
        harness.fsync(paths["ZipNN"])

    saves = {US: lambda: tk.save(paths[US], state, compress=True), "ZipNN": with_zipnn}
    harness.compare(f"{label}: compress and save", saves, before_saving)
    loads = {US: lambda: tk.load(paths[US]), "ZipNN": lambda: coder.decompress(paths["ZipNN"].read_bytes())}
    harness.compare(f"{label}: load, warm", loads, lambda name: harness.make_warm(paths[name]))
    sizes = {name: sum(file.stat().st_size for file in harness.files(path)) / nbytes for name, path in paths.items()}
    return f"{label} shrinks to {sizes[US]:.3f} (ZipNN: {sizes['ZipNN']:.3f})."


if __name__ == "__main__":
    narrow = tk.load(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), framework="torch")
    wide = tk.load(
        hf_hub_download("distilbert/distilgpt2", "model.safetensors"), framework="torch", exclude="*.attn.bias"
    )
    harness.heading("Compression")
    with harness.scratch() as scratch:
        notes = [run("SmolLM2, bfloat16", narrow, scratch), run("distilgpt2, float32", wide, scratch)]
    print("\n" + " ".join(notes))
