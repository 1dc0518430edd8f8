"""Running a TensorFlow graph whose state goes in and out as bytes, as federated computations do."""

from .checkpoint_op import CheckpointOp, SaverDef
from .session import Session, SessionError

__all__ = ["CheckpointOp", "SaverDef", "Session", "SessionError"]
