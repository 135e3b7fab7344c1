"""What a replica asks of a cluster."""

import pytest

from kvgrove.cluster.shares import needs_of_each, warn_if_crowded

NODES = [
    {"Alive": True, "Resources": {"CPU": 6.0, "GPU": 1.0}},
    {"Alive": True, "Resources": {"CPU": 6.0}},
    {"Alive": False, "Resources": {"CPU": 64.0, "GPU": 8.0}},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("device", "threads", "room"), [(None, 1, 12), ("cpu", 4, 2), (None, 8, 0), ("cuda", 1, 1)]
)
def test_a_replica_must_fit_on_one_living_machine(device, threads, room):
    needs = needs_of_each({"device": device}, threads, one_machine=False)
    warn_if_crowded(needs, room, NODES)
    with pytest.warns(RuntimeWarning, match=f"room for {room} of"):
        warn_if_crowded(needs, room + 1, NODES)


def test_on_one_machine_the_gpu_is_shared():
    assert needs_of_each({"device": "cuda"}, 2, one_machine=True) == {"num_cpus": 2}
