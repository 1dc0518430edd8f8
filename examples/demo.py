"""Train a small model twice, killing one run midway, and show that both end the same, bit for bit."""

import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = [sys.executable, Path(__file__).resolve().with_name("train_torch.py")]


def train(folder, run, kill_at=None):
    with subprocess.Popen([*TRAIN, run], cwd=folder, stdout=subprocess.PIPE, text=True) as trainer:
        for count, line in enumerate(trainer.stdout):
            if count % 50 == 0 or count == kill_at:
                print(f"  {line}", end="", flush=True)
            if count == kill_at:
                trainer.kill()
                return
    if trainer.returncode:
        sys.exit("The training failed.")


def command(folder, *arguments):
    print(f"\n$ tensorkeep {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tensorkeep", *arguments], cwd=folder, check=True)


with tempfile.TemporaryDirectory() as folder:
    print("An unbroken run:")
    train(folder, "unbroken")
    print("The same run, killed with SIGKILL:")
    train(folder, "killed", kill_at=87)
    print("Started again:")
    train(folder, "killed")
    command(folder, "ls", "killed")
    command(folder, "inspect", "killed@best", "--select", "model")
    command(folder, "diff", "unbroken", "killed")
    print("\nThe resumed run equals the unbroken one, bit for bit.")
