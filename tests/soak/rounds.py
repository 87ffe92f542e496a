"""Runs the rounds: work under faults, then letting it finish, the audit, and the search for leaks."""

import itertools
import random
import shutil
from collections import Counter

from tests.harness import until
from tests.soak import faults, leaks
from tests.soak.audit import Audit
from tests.soak.finish import Finish
from tests.soak.work import Work

KILLING_SHARE = 0.7  # In the rounds after these one daemon lives on, so that a leak has time to show.
TIMEOUTS_EVERY = 3  # Rounds. In the others, a sleep that counted as awake time would show as a timeout.


def _groups(chance, left_out):
    """One round's faults, in groups that overlap."""
    deck = [fault for fault in chance.sample(faults.DECK, len(faults.DECK)) if fault not in left_out]
    while deck:
        group = [deck.pop()]
        while deck and faults.may_overlap([*group, deck[-1]]) and chance.random() < 0.45:
            group.append(deck.pop())
        yield group


def _sockets(descriptors):
    return sum(name.startswith("socket:") for name in descriptors)


def soak(rig, total, seed, say):
    """Raises `Broken` at the first promise that is not kept. Returns the counts of what was done."""
    chance, counts, history, last_notice, done = random.Random(seed), Counter(), [], 0, 0
    rig.start()
    rig.await_keeper()
    with_one_client = _sockets(rig.descriptors())
    rig.client.close()
    descriptors = until(lambda: _sockets(held := rig.descriptors()) < with_one_client and held)
    for number in itertools.count(1):
        rig.note("round", number)
        left_out = [faults.time_passes] * bool(number % TIMEOUTS_EVERY)
        left_out += [faults.kill_daemon] * (done > total * KILLING_SHARE)
        work = Work(rig, number, random.Random(f"{seed} {number}"))
        finish = Finish(rig, work)
        with work.lingering:
            with work:
                for group in _groups(chance, left_out):
                    if done < total:
                        hit = faults.inject(rig, work, chance, group[: total - done])
                        counts.update(f"fault: {name}" for name in hit)
                        done += len(hit)
            rig.note("finish")
            finish.run()
            notices = finish.notices(last_notice)
            counts += Audit(work, notices).run()
        last_notice = notices[-1]["seq"] if notices else last_notice
        rig.client.prune(older_than="0s")
        leaks.check_mended(rig)
        leaks.check_nothing_is_left(rig, descriptors)
        shutil.rmtree(work.folder)
        history.append(usage := rig.usage())
        say(
            f"{done} faults, {counts['turns']} turns; the daemon has {len(usage.descriptors)}"
            f" descriptors, {usage.objects} objects, {usage.rss / 2**20:.1f} MiB"
        )
        if done == total:
            break
    say(leaks.check_memory(history))
    say(f"the slowest restart of the daemon took {rig.slowest_restart:.1f} s")
    return counts
