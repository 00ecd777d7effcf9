import pickle

from mlpfuse.autotune.block_shapes import message
from mlpfuse.ir.workload import Workload


def test_cached_properties_stay_out_of_a_pickle():
    """Threads that send workloads to compilers pickle them while others fill those caches."""
    workload = Workload.of(message(16, 32), "fp16-autocast", training=True)
    before = pickle.dumps(workload)
    assert workload.typed.layers and workload.graph.users and "typed" in vars(workload)
    assert pickle.dumps(workload) == before
    assert (twin := pickle.loads(before)) == workload and twin.dtypes == workload.dtypes
