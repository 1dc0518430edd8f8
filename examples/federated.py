"""Federated averaging: clients train on data that stays with them, and only checkpoints' bytes are exchanged.

Run it with `python examples/federated.py`, after `pip install 'tensorkeep[session]'`.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

import tensorkeep as tk
from tensorkeep.federated import CheckpointOp, Session

TRUTH = np.array([2.0, -3.0, 0.5], np.float32)


def make_plan():
    """What the server sends once: a graph for linear regression, and the op that saves and restores its weights."""
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        weights = v1.Variable(tf.zeros(3), name="weights")
        x, y = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.float32, [None], "y")
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, weights) - y))
        v1.train.GradientDescentOptimizer(0.1).minimize(loss, name="train")
        saver = v1.train.Saver([weights], write_version=v1.train.SaverDef.V1)
    return graph.as_graph_def().SerializeToString(), CheckpointOp(saver_def=saver.as_saver_def())


class Client:
    def __init__(self, graph, op, examples):
        self.session, self.op, self.examples = Session(graph), op, examples
        random = np.random.default_rng(examples)
        x = random.normal(size=(examples, 3)).astype(np.float32)
        self.data = {"x": x, "y": x @ TRUTH + random.normal(0, 0.01, examples).astype(np.float32)}

    def train(self, model):
        """Takes the bytes of the server's model, and returns those of its own."""
        self.session.restore_state(self.op, model)
        for _ in range(5):
            self.session.restore_state(CheckpointOp(before_restore_op="train"), self.data)  # runs it with feeds
        return self.session.save_state(self.op)


def main(rounds=8):
    graph, op = make_plan()
    clients = [Client(graph, op, examples) for examples in (20, 50, 200)]

    builder = tk.Builder("tf-v1")
    builder.add("weights", np.zeros(3, np.float32))
    model = builder.build()

    with ThreadPoolExecutor() as pool:
        for number in range(1, rounds + 1):
            updates = list(pool.map(Client.train, clients, [model] * len(clients)))
            tk.average(updates, "memory://federated/model", weights=[client.examples for client in clients])
            state = tk.load("memory://federated/model")
            model = tk.dumps(state, "tf-v1")
            print(f"round {number}: {state['weights']}")
    return state


if __name__ == "__main__":
    main()
