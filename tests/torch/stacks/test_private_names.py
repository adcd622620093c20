"""The private names of the libraries are still there. The tests of their jobs use the others."""

import torch

from keepstep.torch.stacks.private import launchers as private
from tests.support.stacks import ON_SERVER, SERVER

pytestmark = ON_SERVER


def look_at_launchers():
    from accelerate import Accelerator
    from lightning.fabric import Fabric

    assert private.is_accumulating() is None
    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters()))
    assert private.is_prepared(model)
    assert private.prepared_by(accelerator)["optimizer"] == [optimizer]
    private.set_skipped(optimizer, True)
    assert accelerator.optimizer_step_was_skipped
    with accelerator.accumulate(model):
        assert private.is_accumulating()
    fabric = Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(net, optimizer.optimizer)
    assert private.is_fabric_module(model) and private.is_fabric_optimizer(optimizer)
    assert private.strategy_of(model) is private.strategy_of(optimizer) is fabric.strategy
    assert private.forward_module(model) is net
    return True


def test_the_private_names_of_accelerate_and_fabric_exist():
    assert SERVER.call(look_at_launchers).result
