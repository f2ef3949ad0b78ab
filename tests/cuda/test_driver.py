"""What we do about particular versions of the driver."""

import pytest

import fp8linear as fl
from fp8linear.cuda import driver

ONES = 2**64 - 1


@pytest.mark.parametrize(
    ("extent", "version", "word"),
    [(2**17 - 1, (13, 1), ONES - 2**21), (16, (12, 8), ONES - 2**21), (2**17, (13, 1), ONES), (16, (13, 2), ONES)],
)
def test_a_small_tensor_is_not_marked_as_large(extent, version, word):
    mended = driver.mend_small_map(driver.TensorMap((ONES,) * 16), extent, version)
    assert list(mended.opaque) == [ONES, word, *14 * [ONES]]


def test_a_compiler_too_new_for_the_driver_is_named():
    driver.check_versions((12, 9), (12, 6))
    with pytest.raises(fl.Error, match=r"supports CUDA 12\.8.*NVRTC 13\.0.*cuda-bindings==12"):
        driver.check_versions((13, 0), (12, 8))
