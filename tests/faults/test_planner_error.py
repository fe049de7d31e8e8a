import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp

from conformance.drivers.hooks import PlannerError

pytestmark = pytest.mark.filterwarnings("ignore")
STATE = {f"w{number}": torch.ones(3) for number in range(4)}


class OnOneThread(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().write_data, plan, planner).result()


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, OnOneThread])
@pytest.mark.parametrize(("key", "hit"), [("w1", "w1"), (None, "w3")])
def test_it_hits_its_key_if_one_thread_takes_all_items(tmp_path, writer, key, hit):
    error = PlannerError(key)
    with pytest.raises(dcp.CheckpointException, match="njected"):
        dcp.save(
            STATE, storage_writer=writer(tmp_path), planner=error.attach(dcp.DefaultSavePlanner())
        )
    assert (error.fired, error.key) == (True, hit)


@pytest.mark.parametrize("key", STATE)
def test_it_hits_a_worker_if_the_caller_shares_the_items(key):
    """The calling thread takes the very key that is named."""
    planner, raised = PlannerError(key).attach(dcp.DefaultSavePlanner()), []
    planner.set_up_planner(STATE, is_coordinator=True)
    items = {i.index.fqn: i for i in planner.finish_plan(planner.create_local_plan()).items}
    own = items.pop(key)

    def work():
        try:
            for item in items.values():
                planner.resolve_data(item)
        except RuntimeError as error:
            raised.append(error)

    (worker := threading.Thread(target=work)).start()
    planner.resolve_data(own)
    worker.join(10)
    assert len(raised) == 1
