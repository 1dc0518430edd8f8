"""TensorFlow's checkpoints and frozen graphs, and the wire format of federated compute."""
