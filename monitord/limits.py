"""A caller's umask, resource limits, priority and CPUs. They travel with its environment, as two variables.

The spawner gives them to the caller's commands. This module is on the CLI's call path.
"""

import os
import resource
from collections.abc import Mapping
from contextlib import suppress

UMASK, LIMITS = "MONITORD_UMASK", "MONITORD_LIMITS"

_RESOURCES = ("NOFILE", "NPROC", "STACK", "AS", "DATA", "FSIZE", "CORE", "CPU", "MEMLOCK")


def own() -> str:
    """This process's, as in `nice=0 NOFILE=1024:4096 cpus=f`. A limit is its soft value, then its hard one."""
    words = [f"nice={os.getpriority(os.PRIO_PROCESS, 0)}"]
    for name in _RESOURCES:
        soft, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
        words.append(f"{name}={soft}:{hard}")
    if hasattr(os, "sched_getaffinity"):
        words.append(f"cpus={sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}")
    return " ".join(words)


def attach(env: Mapping[str, str]) -> Mapping[str, str]:
    """`env` with this process's limits. An empty one stays empty."""
    if not env:
        return env
    result = {**env, LIMITS: own()}
    # `os.umask` could read it only by changing it for every thread.
    with suppress(OSError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        result[UMASK] = status.read(512).split(b"\nUmask:")[1].split()[0].decode()
    return result
