"""What the launch has told this process of its device and its engine."""

import os

from hostprep.protocol.variables import DEVICE_VARIABLE


def is_cpu_rank() -> bool:
    return os.environ.get(DEVICE_VARIABLE) == "cpu" and "LOCAL_RANK" in os.environ


def wants_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
