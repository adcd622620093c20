"""Imports DeepSpeed for the CPU, so that it compiles nothing."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import accelerate  # noqa: F401
import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # Each engine imports it, which takes seconds.

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
