"""A TensorFlow session behind the calls of federated compute's `TfSession`."""

from __future__ import annotations

import glob
import os
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from .. import dtypes
from ..dtypes import Array
from ..errors import CheckpointError, UsageError, need
from ..stores.local.system import reporting
from .checkpoint_op import CheckpointOp

_CODES = """OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED
    RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS
    UNAUTHENTICATED""".split()  # noqa: SIM905


class SessionError(CheckpointError, RuntimeError):
    """TensorFlow refused a graph or failed to run it. `code` is its status, such as "NOT_FOUND"."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code


class Session:
    """Runs a serialized GraphDef. A graph is code, which can read and write files: use only those that you trust.

    A graph that cannot be loaded is reported by `ready` and by every other call. A call that fails leaves the session
    usable, and undoes nothing. Checkpoints pass through memory, or through `tmp_dir` if given; none outlives its call.

    >>> with Session(graph_bytes) as session:
    ...     session.restore_state(op, model)
    ...     session.run_op("train")
    ...     update = session.save_state(op)
    """

    def __init__(self, graph_bytes: bytes, tmp_dir: str | os.PathLike[str] | None = None) -> None:
        self._tf = tf = need("tensorflow", "session", "federated.Session")
        self._tmp_dir = None if tmp_dir is None else os.path.abspath(tmp_dir)
        self._lock = threading.RLock()  # so that no other thread's call comes between a saver and its hooks
        self._graph = tf.Graph()
        self._session = None
        self._problem = ("The session is closed. Make a new one.", "FAILED_PRECONDITION")
        decode_error = need("google.protobuf.message", "session", "federated.Session").DecodeError
        try:
            with self._graph.as_default():
                tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph_bytes), name="")
            self._session = tf.compat.v1.Session(graph=self._graph)
        except (decode_error, ValueError, TypeError, tf.errors.OpError) as error:
            cause = f"The graph cannot be loaded: {error}. Pass the bytes of a GraphDef."
            self._problem = (cause, self._code(error))

    def ready(self) -> bool:
        """True, or raises the reason why the graph could not be loaded."""
        if self._session is None:
            raise SessionError(*self._problem)
        return True

    def run_op(self, name: str) -> None:
        """Run a node. The empty name runs nothing."""
        self._run(name)

    def get_outputs(self, names: Iterable[str]) -> dict[str, Array]:
        """The values of tensors, from one run, under the names as given. `a` means `a:0`."""
        names = [names] if isinstance(names, str) else list(names)
        with self._running(f"Fetching {names}") as session:
            values = session.run([self._tensor(name) for name in names]) if names else []
        return {name: _as_array(value) for name, value in zip(names, values)}

    def save_state(self, op: CheckpointOp) -> bytes:
        """Run `before_save_op`, the saver and `after_save_op`. Returns the saver's file, or no bytes without one."""
        with self._hooks(op.before_save_op, op.after_save_op):
            if op.saver_def is None:
                return b""
            with self._scratch() as path:
                self._run(op.saver_def.save_tensor_name, {op.saver_def.filename_tensor_name: path})
                doing = "Reading the saver's one file (build it with write_version=V1 and sharded=False)"
                with self._running(doing), self._tf.io.gfile.GFile(path, "rb") as file:
                    return bytes(file.read())

    def restore_state(self, op: CheckpointOp, state: bytes | bytearray | memoryview | Mapping[str, Any]) -> None:
        """Run `before_restore_op`, the saver on the bytes of a checkpoint, and `after_restore_op`.

        Tensors by name are instead fed to `before_restore_op`, and `op` must then have no saver.
        """
        self.ready()
        if isinstance(state, Mapping):
            if op.saver_def is not None:
                raise UsageError("An op with a saver_def restores from bytes. Pass dumps(tensors, 'tf-v1').")
            with self._hooks(op.before_restore_op, op.after_restore_op, state):
                return
        if not isinstance(state, bytes | bytearray | memoryview):
            raise UsageError(f"restore_state takes bytes or a dict of tensors, not a {type(state).__name__}.")
        with self._hooks(op.before_restore_op, op.after_restore_op):
            if op.saver_def is not None:
                with self._scratch() as path:
                    with self._running("Writing the saver's file"), self._tf.io.gfile.GFile(path, "wb") as file:
                        file.write(bytes(state))
                    # The restoring operations take a pattern.
                    self._run(op.saver_def.restore_op_name, {op.saver_def.filename_tensor_name: glob.escape(path)})

    def close(self) -> None:
        with self._lock:
            if self._session is not None:
                self._session.close()
            self._session = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _code(self, error: Exception) -> str:
        return _CODES[error.error_code] if isinstance(error, self._tf.errors.OpError) else "INVALID_ARGUMENT"

    @contextmanager
    def _running(self, doing: str) -> Iterator[Any]:
        with self._lock:
            self.ready()
            try:
                yield self._session
            except CheckpointError:
                raise
            except (self._tf.errors.OpError, LookupError, ValueError, TypeError, OverflowError) as error:
                code = self._code(error)
                raise SessionError(f"{doing} failed ({code}): {getattr(error, 'message', error)}", code) from error

    @contextmanager
    def _hooks(self, before: str, after: str, feeds: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Nothing follows a failure of `before`. `after` follows even a failure of the block, and its error wins."""
        with self._lock:
            self._run(before, feeds)
            try:
                yield
            finally:
                self._run(after)

    def _run(self, target: str, feeds: Mapping[str, Any] | None = None) -> None:
        with self._running(f"Running {target!r}") as session:
            if not target:
                return
            try:
                node = self._graph.get_operation_by_name(target.removesuffix(":0"))
            except (KeyError, ValueError):
                raise SessionError(f"The graph has no node named {target!r}. Check the name.", "NOT_FOUND") from None
            session.run(node, dict(self._feed(name, value) for name, value in (feeds or {}).items()))

    def _tensor(self, name: str) -> Any:
        return self._graph.get_tensor_by_name(name if ":" in name else f"{name}:0")

    def _feed(self, name: str, value: Any) -> tuple[Any, Array]:
        """TensorFlow's Python session would cast whatever it is fed, where its C++ one refuses."""
        tensor = self._tensor(name)
        wanted = np.dtype(tensor.dtype.as_numpy_dtype)
        typed = hasattr(value, "dtype")
        array = np.asarray(value, None if typed or wanted != dtypes.STRING else object)
        if typed and not dtypes.is_lossless(dtypes.little_endian(array.dtype), wanted[0] if wanted.names else wanted):
            raise TypeError(f"{name!r} is {tensor.dtype.name}, which cannot hold every {array.dtype}. Cast it first.")
        if not typed and wanted.kind in "biu" and not np.array_equal(array.astype(wanted), array):
            raise TypeError(f"{name!r} is {tensor.dtype.name}, which cannot hold the value given.")
        return tensor, array

    @contextmanager
    def _scratch(self) -> Iterator[str]:
        """A name for a saver's file. A saver may write others that start with it, and those go too."""
        if self._tmp_dir is not None:
            with reporting(self._tmp_dir, "write"), tempfile.TemporaryDirectory(dir=self._tmp_dir) as folder:
                yield os.path.join(folder, "state.ckp")
            return
        files, path = self._tf.io.gfile, f"ram://tensorkeep/{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            for name in files.glob([f"{path}*/*", f"{path}*"]):
                files.remove(name)


def _as_array(value: Any) -> Array:
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.view(array.dtype[0]) if array.dtype.names else array  # a quantized type is a record
