"""Runs in Caffe2's own Python. Reads a request as a pickle on stdin, and writes the answer as one to stdout."""

import pickle
import sys

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def plain(array):
    """NumPy's own pickles do not pass between its versions."""
    return array.dtype.name, array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes()


def fetch(name):
    try:
        value = workspace.FetchBlob(name)
    except TypeError:
        blob = workspace.FetchInt8Blob(name)
        return plain(blob.data), blob.scale, blob.zero_point
    if isinstance(value, np.ndarray):
        return plain(value)
    return value if isinstance(value, bytes) else workspace.SerializeBlob(name)


def load(path):
    run("Load", [], [], db=path, db_type="minidb", absolute_path=1, load_all=1)


def run_net(path):
    with open(path, "rb") as file:
        workspace.RunNetOnce(caffe2_pb2.NetDef.FromString(file.read()))


def copy(source, target, bfloat16=False, chunk_size=0):
    load(source)
    option = caffe2_pb2.BlobSerializationOptions(chunk_size=chunk_size, float_format=2 if bfloat16 else 0)
    options = caffe2_pb2.SerializationOptions(options=[option])
    run("Save", workspace.Blobs(), [], db=target, db_type="minidb", absolute_path=1, options=options)


def write_net(path, operators):
    net = caffe2_pb2.NetDef(op=[core.CreateOperator(kind, [], [name], **given) for kind, name, given in operators])
    with open(path, "wb") as file:
        file.write(net.SerializeToString())
    run_net(path)


def write_others(path):
    """Blobs that are not tensors."""
    run("LongIndexCreate", [], ["index"], max_elements=9)
    workspace.FeedBlob("keys", np.array([5, 7]))
    run("IndexGet", ["index", "keys"], ["ids"])
    run("CreateMap", [], ["map"])
    run("CreateCounter", [], ["counter"], init_count=3)
    run("CreateMutex", [], ["mutex"])
    run("Save", workspace.Blobs(), [], db=path, db_type="minidb", absolute_path=1)


answers = []
for function, *arguments in pickle.load(sys.stdin.buffer):
    workspace.ResetWorkspace()
    globals()[function](*arguments)
    answers.append({name: fetch(name) for name in workspace.Blobs()})
pickle.dump(answers, sys.stdout.buffer)
