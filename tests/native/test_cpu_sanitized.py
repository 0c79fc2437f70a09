import pytest

from layerscope.kernels import _native
from tests.cases import GROUPS, cases
from tests.native import harness


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return harness.build_cpu(tmp_path_factory.mktemp("native") / "cpu", harness.ADDRESS)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("instructions", _native.INSTRUCTION_SETS)
@pytest.mark.slow
def test_under_address_and_undefined_behaviour_sanitizers(driver, instructions, group):
    harness.check([driver, instructions], cases(group))


@pytest.mark.parametrize("instructions", _native.INSTRUCTION_SETS)
def test_channels_and_masks(driver, instructions):
    harness.check_masks([driver, instructions])
    harness.check_channels([driver, instructions])
