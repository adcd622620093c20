import numpy as np
import pytest

from keepstep.format.checksums import block_digests
from keepstep.snapshot.scan import scan_all


@pytest.mark.parametrize("in_parallel", [False, True])
def test_one_pass_finds_the_hashes_and_the_flaws_of_two(in_parallel):
    sizes, block = (0, 5, 1 << 17, (1 << 17) + 1, 700_001, 700_001, 700_001), 1 << 20
    arrays = [np.random.default_rng(size).random(size, np.float32) for size in sizes]
    arrays[1][4] = arrays[4][-1] = arrays[5][0] = -np.inf
    arrays[5][400_000] = np.nan
    tensors = [("float32", each.view(np.uint8), block) for each in arrays]
    hashes, flaws = zip(*scan_all(tensors, in_parallel), strict=True)
    assert list(hashes) == [block_digests(data, block) for _, data, _ in tensors]
    assert flaws == ("", "infinity", "", "", "infinity", "NaN", "")
