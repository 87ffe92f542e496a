"""Checks that a finished round has left nothing behind, and that what was deleted is back."""

import json
import re
from collections import Counter
from contextlib import suppress

from tests.soak.rig import ANCHOR, RECOVERY, RUNAWAY, await_none, processes, require

WARM_UP = 4  # Rounds in which a daemon may still grow, as it imports code and fills caches.
MOST_OBJECTS_PER_ROUND = 150
MOST_RSS_GROWTH = 8 << 20


def _more_than(before, now):
    def kinds(descriptors):
        return Counter(re.sub(r"\[\d+\]", "", name) for name in descriptors)

    # SQLite keeps the descriptor of a closed connection for the next, as closing it would drop the file's locks.
    spare = {name: 2 for name in now if name.endswith(".sqlite3")}
    return kinds(now) - kinds(before) - Counter(spare)


def check_mended(rig):
    state, client = rig.box.state, rig.client
    added = client.wake(ANCHOR, "It is removed at once.", delay="5000w")["id"]

    def missing():
        with suppress(FileNotFoundError):
            if added in [it["id"] for it in json.loads((state / f"queues/{ANCHOR}.json").read_bytes())]:
                return [
                    it for it in ("daemon.lock", "keeper.sock", "reserve/space") if not (state / it).exists()
                ]
        return "the view of a queue"

    await_none(missing, "a deleted file did not come back", 2 * RECOVERY)
    client.remove_message(ANCHOR, added)
    rig.await_keeper()


def check_nothing_is_left(rig, descriptors):
    def others():
        own = {rig.pid, *(it.pid for it in rig.helpers("keeper")[:1])}
        return [(it.pid, it.argv[:1], it.argv[-3:]) for it in processes() if it.pid not in own]

    await_none(rig.jobs, "files were left behind")
    rig.pass_time(2)  # The spawner stays for a moment.
    rig.client.resume_session(ANCHOR)
    await_none(others, "processes were left behind")
    rig.client.close()
    await_none(lambda: _more_than(descriptors, rig.descriptors()), "descriptors leaked")


def check_memory(history):
    """`history` has the usage after each round."""
    lived = [usage for usage in history if usage.pid == history[-1].pid][WARM_UP:]
    if (half := len(lived) // 2) < 3:
        return "too few rounds to judge memory"
    # Idle worker threads and the like come and go, and a leak raises the floor under them.
    early, late = lived[:half], lived[-half:]
    per_round = (min(it.objects for it in late) - min(it.objects for it in early)) / (len(lived) - half)
    growth = min(it.rss for it in late) - min(it.rss for it in early)
    summary = (
        f"one daemon, {len(lived)} rounds: {per_round:+.0f} objects a round, RSS {growth / 2**20:+.1f} MiB"
    )
    require(per_round <= MOST_OBJECTS_PER_ROUND and growth <= MOST_RSS_GROWTH, RUNAWAY, "memory", summary)
    return summary
