"""Lets a test trace and lower code for hardware that the machine does not have."""

from contextlib import contextmanager
from unittest import mock

from carjax.models import hardware
from carjax.models.hardware import Hardware

H100 = Hardware("cuda", 9)
V100 = Hardware("cuda", 7)


@contextmanager
def pretend(target):
    """Inside, carjax chooses precisions and kernels for `target`."""
    with mock.patch.object(hardware, "target", lambda: target):
        yield
