"""Imports DeepSpeed for the CPU, so that it compiles nothing."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import accelerate  # noqa: F401
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
