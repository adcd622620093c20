"""Saves and restores what other callbacks remember, such as ``EarlyStopping``'s patience."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, nn, ops
from mindspore.train import EarlyStopping, History, ReduceLROnPlateau

from keepstep._log import warn
from keepstep.format.decode import Decoder
from keepstep.format.encode import Encoder, Node
from keepstep.format.leaves import Path
from keepstep.mindspore import files, private
from keepstep.objects.attributes import Attributes, LostAttributes, Saved
from keepstep.objects.capture import Origins
from keepstep.objects.kinds import MAX_BYTES, Kinds

_WITH_MEMORY = (EarlyStopping, History, ReduceLROnPlateau)
"""MindSpore's other callbacks keep only timers, files and what else belongs to one launch."""
_CURE = "Keep larger state in Parameters of the network or of append_info"
_TENSOR = "mindspore.tensor"


class Callbacks:
    """Watches the attributes of a training's callbacks, from the time that it is made."""

    def __init__(self, callbacks: Iterable[Any], network: Any) -> None:
        saved = set(map(id, network.get_parameters()))
        cells = {f"network.{name}": cell for name, cell in network.cells_and_names()}
        kinds, counts = _Kinds(), Counter[str]()
        self._watched: dict[str, Attributes] = {}
        self._lost = LostAttributes(warn, _CURE)
        for each in filter(has_memory, callbacks):
            counts[name := type(each).__name__] += 1
            name += f"#{counts[name]}" if counts[name] > 1 else ""
            origins = Origins(kinds, cells)
            self._watched[name] = Attributes(name, each, origins, lambda x: id(x) in saved)

    def export(self) -> dict[str, Saved]:
        saved = {name: each.export() for name, each in self._watched.items()}
        self._warn_of_lost()
        return {name: values for name, values in saved.items() if values}

    def restore(self, saved: Mapping[str, Saved]) -> None:
        for name, each in self._watched.items():
            each.restore(saved.get(name, {}))
        self._warn_of_lost()

    def _warn_of_lost(self) -> None:
        self._lost.report(each.lost for each in self._watched.values())


def has_memory(callback: Any) -> bool:
    is_library = type(callback).__module__.startswith(("mindspore.", "keepstep."))
    is_saver = hasattr(callback, "latest_ckpt_file_name")
    return isinstance(callback, _WITH_MEMORY) or not (is_library or is_saver)


class _Kinds(Kinds):
    """Adds MindSpore's tensors, and takes a cell for its parameters."""

    def is_array(self, value: Any) -> bool:
        return isinstance(value, Tensor) or super().is_array(value)

    def is_code(self, value: Any) -> bool:
        library = mindspore.Model, mindspore.dataset.Dataset, mindspore.RunContext, ops.Primitive
        is_context = isinstance(value, dict) and type(value).__module__.startswith("mindspore.")
        return isinstance(value, library) or is_context or super().is_code(value)

    def attributes(self, value: Any) -> dict[str, Any] | None:
        return None if isinstance(value, nn.Cell) else super().attributes(value)

    def watched_attributes(self, value: Any) -> dict[str, Any]:
        if isinstance(value, nn.Cell):
            return dict(value.parameters_and_names())
        return super().watched_attributes(value)

    def has_only_attributes(self, value: Any) -> bool:
        return not isinstance(value, nn.Cell) and super().has_only_attributes(value)

    def is_part_of_training(self, value: Any) -> bool:
        return isinstance(value, mindspore.Generator) or super().is_part_of_training(value)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if not isinstance(owner, nn.Cell):  # Its parameters are overwritten in place.
            super().set_attribute(owner, name, value)

    def form(self, array: Any) -> Hashable:
        return None if isinstance(array, Tensor) else super().form(array)

    def overwrite(self, live: Any, new: Any) -> bool:
        if not isinstance(live, Tensor):
            return super().overwrite(live, new)
        if not isinstance(new, Tensor) or (live.shape, live.dtype) != (new.shape, new.dtype):
            return False
        if isinstance(live, Parameter):
            files.put(live, new)
        else:
            live.copy_(new)
        return True

    def checksum(self, array: Any) -> Hashable:
        if isinstance(array, Tensor) and array.nbytes > MAX_BYTES:
            array = array.reshape(-1)[:: array.size // 4096 | 1]  # So a device copies no more.
        return super().checksum(files.as_array(array)[1] if isinstance(array, Tensor) else array)


class TensorEncoder(Encoder):
    """Encodes MindSpore's tensors and parameters too."""

    def foreign(self, value: Any, path: Path) -> Node | None:
        if not isinstance(value, Tensor):
            return None
        return {
            "$": _TENSOR,
            "value": self.encode(files.as_array(value)[1], path),
            "dtype": str(value.dtype),
            "shape": list(value.shape),
            "parameter": value.name if isinstance(value, Parameter) else None,
        }


class TensorDecoder(Decoder):
    """Decodes what ``TensorEncoder`` has encoded."""

    def foreign(self, tag: str, node: Node) -> Any:
        if tag != _TENSOR:
            return super().foreign(tag, node)
        dtypes = {
            str(x): x for x in vars(mindspore.dtype).values() if isinstance(x, mindspore.Type)
        }
        data = self.value(node["value"]).tobytes()
        tensor = private.tensor_of(data, tuple(node["shape"]), dtypes[node["dtype"]])
        return tensor if node["parameter"] is None else Parameter(tensor, node["parameter"])
