import os

from hypothesis import HealthCheck, settings

from benchmarks import ray_cluster

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.update(ray_cluster.ENVIRONMENT)  # Ray reads some of it on import.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
