"""For the scripts that run unchanged on Ray and, by `stayput.as_ray`, on Stayput."""

from collections.abc import Callable, Mapping

import ray

import measure

# For each module that `import ray` can give, its system and its package.
SYSTEMS = {"ray": ("ray", "ray"), "stayput": ("stayput-python", "stayput-actors")}


def main(workloads: Mapping[str, Callable[[], measure.Figure]]) -> None:
    measure.main(*SYSTEMS[ray.__name__], workloads)
    ray.shutdown()
