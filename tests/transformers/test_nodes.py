"""A directory for each node."""

import pytest

from tests.support.trainers import assert_exact_on_nodes
from tests.support.transformers_scripts import train


@pytest.mark.long
def test_a_training_in_memory_survives_swapped_and_lost_nodes(memory, tmp_path):
    assert_exact_on_nodes(train, memory, tmp_path / "mirror", ("step", 2), ("step", 4))
