"""Every private name of MindSpore that keepstep relies on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mindspore import Tensor, ops
from mindspore.common.seed import _KERNEL_SEED
from mindspore.communication import get_rank
from mindspore.ops.function import nn_func
from mindspore.parallel._cell_wrapper import destroy_allgather_cell
from mindspore.train._utils import get_parameter_redundancy, remove_param_redundancy
from mindspore.train.serialization import _convert_save_obj_to_param_list


def entries(network: Any, integrated: bool, wanted: Callable[[str], bool] | None) -> dict[str, Any]:
    """Return what ``save_checkpoint`` would write of ``network``, with split tensors gathered."""
    listed = _convert_save_obj_to_param_list(network, integrated, None, wanted)
    # A parameter that was offloaded comes as a list, with its tensor second.
    return {e["name"]: e["data"][1] if type(e["data"]) is list else e["data"] for e in listed}


def rank_share(network: Any) -> Callable[[str], bool]:
    """Return a test for the parameters that this worker saves, when each is saved only once."""
    layouts = network.parameter_layout_dict
    shares = remove_param_redundancy(get_parameter_redundancy(layouts or network))
    share = shares.get(get_rank()) or ()
    return lambda name: name in share or (bool(layouts) and name not in layouts)


def end_gathering() -> None:
    """Drop the cell that ``entries`` keeps for gathering. It belongs to one training."""
    destroy_allgather_cell()


def flush_caches(network: Any) -> None:
    """Bring the rows of embeddings that are cached on the device back to the host."""
    for parameter in network.get_parameters():
        if parameter.cache_enable:
            Tensor(parameter).flush_from_cache()


def tensor_of(data: bytes, shape: tuple[int, ...], dtype: Any) -> Any:
    """Make a tensor from bytes, for the dtypes that NumPy lacks."""
    return Tensor(Tensor.convert_bytes_to_tensor(data, shape, dtype))


def is_compiled(network: Any) -> bool:
    return bool(network.compile_cache or network.parameter_layout_dict)


def compile_again(network: Any) -> None:
    """Keep a network from using the graphs that it has, unless they have sliced its parameters."""
    if not network.parameter_layout_dict:
        network._create_time += 1


def operator_seeds() -> dict[tuple[str, int], int]:
    """Return the seed that each kind of random operator gets next."""
    return dict(_KERNEL_SEED)


def set_operator_seeds(seeds: Mapping[tuple[str, int], int]) -> None:
    _KERNEL_SEED.update(seeds)


@contextmanager
def channel_operators_from(make: Callable[[float], Any]) -> Iterator[None]:
    """Have each new operator for dropout of channels come from ``make(keep_prob)``.

    ``ops.dropout1d``, ``2d`` and ``3d`` make one at each call, and so may a ``construct``.
    """
    # The compiler looks a module up by its name, so a copy of it would not do.
    homes = [vars(each) for each in (nn_func.NN_OPS, ops, ops.operations)]
    originals = {name: homes[0][name] for name in ("Dropout2D", "Dropout3D")}
    for names in homes:
        names.update(dict.fromkeys(originals, make))
    try:
        yield
    finally:
        for names in homes:
            names.update(originals)


def send_breakpoints_to(callback: Any, directory: str, prefix: str) -> None:
    """Set the attributes from which ``Model`` names the file that ``exception_save`` writes."""
    callback._directory, callback._exception_prefix = directory, prefix
