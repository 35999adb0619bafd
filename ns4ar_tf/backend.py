"""The only module that imports TensorFlow and Keras, after setting their environment variables."""

import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ns4ar_tf.errors import InputError
from ns4ar_tf.utils import gc_config
from ns4ar_tf.utils.parallel import get_thread_limit


@contextmanager
def _capture_import_messages() -> Iterator[None]:
    """TensorFlow prints some messages before it reads its log level. They show only on failure."""
    if "tensorflow" in sys.modules:
        yield
        return
    with tempfile.TemporaryFile() as messages:
        stderr_descriptor = os.dup(2)
        os.dup2(messages.fileno(), 2)
        try:
            yield
        except BaseException:
            messages.seek(0)
            os.write(stderr_descriptor, messages.read())
            raise
        finally:
            os.dup2(stderr_descriptor, 2)
            os.close(stderr_descriptor)


# Runs the CSR product on oneDNN where TensorFlow has it, which halves its time on x86.
os.environ.setdefault("TF_ENABLE_ONEDNN_SPMM", "1")
# TensorFlow enables oneDNN by itself only on CPUs with extensions such as AVX-512 VNNI.
if platform.machine().lower() in ("x86_64", "amd64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if threads := get_thread_limit():
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", threads)

with _capture_import_messages(), gc_config.suspend_gc_for_import():
    import keras
    import tensorflow as tf

if keras.backend.backend() != "tensorflow":
    raise InputError(
        f"ns4ar_tf needs Keras on TensorFlow, not on {keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow."
    )

__all__ = ["keras", "tf"]
