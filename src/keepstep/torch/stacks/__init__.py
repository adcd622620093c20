"""The libraries that wrap or shard torch's objects: Accelerate, Fabric, DeepSpeed and FSDP1.

The rest of ``keepstep.torch`` sees the module, the optimizer and the scheduler inside. None of
these libraries is imported here unless the script has imported it.
"""
