import pytest

from layerscope.bench.peers import PEERS
from tests.test_bench import rows_of, workload


@pytest.mark.parametrize("every", [1, 2])
def test_each_peer_records_the_right_values_at_the_given_rate(every):
    rows = rows_of(*workload(), peers=True, every=every)
    assert {name: rows[name]["right"] for name in PEERS} == dict.fromkeys(PEERS, "yes"), rows
    assert rows["cmn_ai"]["syncs"] == 3 * 6 / every  # three copies for each of six sites
    assert rows["fastai, cpu=False"]["syncs"] == 3 * 6 / every
