"""Lets a round's work end. Time is skipped only while nothing runs, so that no timeout can hide a hang."""

import json
from collections import Counter
from datetime import datetime

from monitord.clock import MINUTE
from tests.soak.rig import ANCHOR, REPEATED, SILENT, await_none, require

_STEP = 20  # Less than any timeout, in case a command starts just as the time is skipped.
_LONGEST_PAUSE = (
    20 * MINUTE
)  # No retry or follow-up waits longer, unless a jump of the wall clock has stalled it.


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


class Finish:
    def __init__(self, rig, work):
        self.rig, self.work, self.client = rig, work, rig.client
        self._may_pass = _LONGEST_PAUSE

    def _nudge(self):
        """The daemon would notice a jump by itself, within seconds."""
        self.client.resume_session(ANCHOR)

    def _pass(self, wanted):
        if (step := min(wanted, _STEP, self._may_pass)) > 0:
            self._may_pass -= step
            self.rig.pass_time(step)
            self._nudge()

    def _monitors(self):
        endless = {request.tag for request in self.work.of_kind("endless")}
        return [it["id"] for it in self.client.list_monitors() if it["description"] not in endless]

    def _pending(self, *ignored):
        sessions = [self.client.show_session(session) for session in self.work.sessions]
        waits = [wait for session in sessions for wait in session["waitingOn"] if wait["kind"] not in ignored]
        turns = [session["turn"] for session in sessions if session["turn"]]
        timed = [wait for wait in waits if wait["at"]]
        if timed and not turns and not any("is running" in wait["why"] for wait in waits):
            first = min(timed, key=lambda wait: seconds(wait["at"]))
            left = seconds(first["at"]) - self.rig.now()
            if first["kind"] != "wake":
                self._pass(left)
            elif left > 0:
                self.rig.jump(left)
                self._nudge()
        return turns + [wait["id"] or wait["why"] for wait in waits]

    def _schedules_with_a_slot_to_come(self):
        shown = self.client.call("schedule.list")
        if any(it["waitingSlots"] for it in shown) and not self._commands_run():
            self._pass(5)
        self._nudge()
        return [it["name"] for it in shown if seconds(it["nextAt"]) <= self.rig.now() or it["waitingSlots"]]

    def _commands_run(self):
        return len(self.rig.jobs()) > len(self.client.list_monitors())

    def run(self):
        rig, client, work = self.rig, self.client, self.work
        await_none(self._monitors, "a monitor is stuck")
        # With the wall clock still where the faults left it, only wakes and slots may have to wait for it.
        await_none(lambda: self._pending("wake", "schedule"), "a follow-up, a retry or a goal is stuck")
        rig.jump(max(0, rig.latest - rig.now()) + 61)  # Each schedule gets a slot.
        await_none(self._schedules_with_a_slot_to_come, "a schedule is stuck")
        for schedule in client.call("schedule.list"):
            client.call("schedule.remove", name=schedule["name"])
        await_none(self._pending, "a session was never woken")
        for session in (*work.sessions, work.flooded, work.pull):
            client.close_session(session)
        await_none(
            lambda: [it["id"] for it in client.list_sessions() if not it["closedAt"] and it["id"] != ANCHOR],
            "a session does not close",
        )

    def notices(self, after):
        """Each reaches the person, once, and none reports a bug. Returns those past `after`."""
        rig, notices = self.rig, []
        while page := self.client.notices(after=after):
            notices, after = notices + page, page[-1]["seq"]

        def times_told():
            told = rig.notified.read_bytes().splitlines() if rig.notified.exists() else ()
            return Counter(json.loads(line)["id"] for line in told)

        def untold():
            if (left := {notice["id"] for notice in notices} - set(times_told())) and not rig.jobs():
                self._pass(10)
            return left

        def traces(kind):
            events = rig.box.events(None, "trace")
            return [event["payload"] for event in events if event["kind"] == f"daemon/{kind}"]

        if bugs := [notice["text"] for notice in notices if notice["kind"] == "bug"]:
            require(
                False, "the daemon hit a bug", bugs, *(it["traceback"][-1400:] for it in traces("error")[-3:])
            )
        await_none(untold, SILENT)
        # A notifier that failed is run again, and the log says so.
        times = times_told()
        if twice := [notice for notice in notices if times[notice["id"]] > 1]:
            retries = Counter(trace["notice"] for trace in traces("notify-failed"))
            for notice in twice:
                require(times[notice["id"]] <= 1 + retries[notice["seq"]], REPEATED, notice)
        return notices
