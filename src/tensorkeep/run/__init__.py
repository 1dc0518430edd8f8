"""Training runs: folders of numbered checkpoints, with resume and retention."""
