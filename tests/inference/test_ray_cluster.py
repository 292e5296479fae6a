"""A real Ray cluster of two nodes on loopback."""

import os
import subprocess
import sys

import gpro_data
from support.datasets import digit_rows, write_jsonl

ALL_ATTEMPTS = "SELECT sample_id, rollout, response FROM attempts ORDER BY ALL"

# In a process of its own, since Ray reads its settings at import. As soon as the second node has taken
# rows, it is killed with its worker.
SCRIPT = """
import logging, sys
import gpro_data
from gpro_data.inference import ray_cluster as cluster

logging.basicConfig()
logging.getLogger("gpro_data").setLevel("INFO")
cluster.ROWS_PER_CHUNK["cpu"] = 4
with cluster.private_ray(local=True) as ray:
    from ray.cluster_utils import Cluster

    size = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
    nodes = Cluster(initialize_head=True, head_node_args=size | {"include_dashboard": False})
    doomed = nodes.add_node(**size)
    nodes.wait_for_nodes()

real_assign, waiting = cluster._Pool._assign, []

def assign(pool, actor, chunk):
    real_assign(pool, actor, chunk)
    if doomed in nodes.worker_nodes:
        if not waiting:  # Hold the rows back until both workers are up.
            waiting.append(ray.get(list(pool._running)))
        if ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())) == doomed.node_id:
            future = next(future for future, (each, _) in pool._running.items() if each is actor)
            entry = pool._running.pop(future)
            pool._running[actor.__ray_call__.remote(lambda _: __import__("time").sleep(600))] = entry
            nodes.remove_node(doomed, allow_graceful=False)

cluster._Pool._assign = assign
try:
    gpro_data.mine(sys.argv[1], sys.argv[2], prompt="plain", max_new_tokens=8, ray=nodes.address)
finally:
    nodes.shutdown()
"""


def test_a_lost_workers_rows_are_redone(student, tmp_path, query, float32):
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 40))
    # Notice a dead node in a second or two, not in half a minute.
    quick = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "300"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, student, data],
        env=os.environ | quick,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert "Starting 2 Ray workers" in done.stderr and "worker was lost" in done.stderr
    gpro_data.mine(student, data, prompt="plain", max_new_tokens=8, workspace="alone")
    assert query(ALL_ATTEMPTS) == query(ALL_ATTEMPTS, "alone")
