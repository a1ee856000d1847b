"""Signed messages between workers and servers. Nothing is unpickled before its signature holds."""

import hashlib
import hmac
import os
import pickle
from typing import Any

import cloudpickle

SECRET_VARIABLE = "KVSTORE_SECRET"
_SIGNATURE_BYTES = hashlib.sha256().digest_size


class BadSignature(ValueError):
    """The message was not made with this job's secret."""


def job_secret() -> bytes | None:
    """The secret that the launcher gave the job, or None if the servers are stock ones."""
    return os.environb.get(SECRET_VARIABLE.encode()) or None


def sign(secret: bytes, message: Any) -> bytes:
    payload = cloudpickle.dumps(message)
    return hmac.digest(secret, payload, "sha256") + payload


def verify(secret: bytes, signed: bytes) -> Any:
    signature, payload = signed[:_SIGNATURE_BYTES], memoryview(signed)[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(secret, payload, "sha256")):
        raise BadSignature
    return pickle.loads(payload)
