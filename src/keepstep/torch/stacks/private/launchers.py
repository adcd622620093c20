"""The private names of Accelerate and Fabric."""

from __future__ import annotations

from typing import Any

from keepstep.torch.stacks.imported import classes

_FABRICS = ("lightning.fabric", "lightning_fabric")


def fabric_classes(module: str, name: str) -> tuple[type[Any], ...]:
    return classes(name, *(f"{package}.{module}" for package in _FABRICS))


def prepared_by(accelerator: Any) -> dict[str, list[Any]]:
    """Return what an Accelerator saves, by the stem of its file in ``save_state``."""
    return {
        "model": accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "custom_checkpoint": accelerator._custom_objects,
    }


def is_prepared(module: Any) -> bool:
    return "_is_accelerate_prepared" in vars(module)


def set_skipped(optimizer: Any, was_skipped: bool) -> None:
    """Set what ``step_was_skipped`` returns for one of Accelerate's optimizers."""
    optimizer._is_overflow = was_skipped


def is_accumulating() -> bool | None:
    """Return whether Accelerate holds gradients back now. None if no Accelerator was made."""
    for kind in classes("GradientState", "accelerate.state"):
        if kind._shared_state:
            return not kind._shared_state["sync_gradients"]
    return None


def is_fabric_module(value: object) -> bool:
    return isinstance(value, fabric_classes("wrappers", "_FabricModule"))


def is_fabric_optimizer(value: object) -> bool:
    return isinstance(value, fabric_classes("wrappers", "_FabricOptimizer"))


def strategy_of(wrapper: Any) -> Any:
    """Return the strategy of a module or an optimizer that Fabric has set up."""
    return wrapper._strategy


def forward_module(wrapper: Any) -> Any:
    """Return what one of Fabric's modules calls, such as a DDP wrapper."""
    return wrapper._forward_module


def compiled_module(wrapper: Any) -> Any:
    return wrapper._orig_mod
