"""Checks a finished round against the three promises. `costs.py` has the little that a fault may cost."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from monitord.paths import Paths
from monitord.storage.reader import LogReader
from tests.soak.costs import Excuses
from tests.soak.finish import seconds
from tests.soak.rig import LOST, REPEATED, RUNAWAY, SILENT, require
from tests.soak.work import HIT_EVERY


def _read(path):
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


class Audit:
    def __init__(self, work, notices):
        self.work, self.costs = work, work.costs
        self.counts = Counter()
        self.events = defaultdict(list, notice=notices)
        for session in work.sessions:
            for event in work.rig.box.events(session):
                if event["type"] != "notice":
                    self.events[event["type"]].append({**event, "session": session})
        self.prompts = {path.name: path.read_text() for path in work.folder.glob("msg_*")}
        self.runs = defaultdict(list, {path.stem: _read(path) for path in work.folder.glob("*.runs")})
        others = _read(work.folder / "conditions") + _read(work.rig.notifier_runs)
        begun = {run[0] for runs in (*self.runs.values(), others) for run in runs}
        begun |= {job for path in work.folder.glob("*.journal") for _, _, job in _read(path)}
        self.excuses = Excuses(self.costs.harmed, begun)

    def find(self, type, **wanted):
        return [event for event in self.events[type] if wanted.items() <= event.items()]

    def jobs_of(self, request):
        """One for each time that its command began."""
        return [run[0] for run in self.runs[request.tag]]

    def stored(self, request, type, **wanted):
        """The one event that says that the request was carried out, or None if it was not."""
        found = self.find(type, **wanted)
        require(len(found) <= 1, REPEATED, request, found)
        require(found or request.fate != "acknowledged", LOST, request)
        require(not found or request.fate != "refused", "a refused request was carried out", request)
        return found[0] if found else None

    def _dropped(self, jobs, **source):
        """Whether the log says that the end of a harmed job's output is missing."""
        return jobs and self.find("log.dropped", **source) and self.excuses.use(jobs[-1])

    def run(self):
        for check in (self.requests, self.turns, self.messages, self.monitors, self.goals, self.schedules):
            check()
        return self.counts

    def requests(self):
        require(not self.events["log.trimmed"], LOST, "a small log was trimmed", self.events["log.trimmed"])
        for name, runs in self.runs.items():
            require(all(run[1:] == [self.work.token] for run in runs), LOST, "a variable of", name, runs)
        for request in self.work.requests:
            self.counts[f"requests {request.fate}"] += 1
            # A message may be under way by the time of its removal.
            if request.fate == "refused" and request.kind != "removal":
                require(self.costs.may_refuse(*request.times), "a request was refused for no reason", request)

    def turns(self):
        """Each queued message ran once and alone, or was removed, or a notice says why not."""
        jobs = defaultdict(list)
        for session in self.work.sessions:
            journal = _read(self.work.folder / f"{session}.journal")
            for word, message, job in journal:
                jobs[message] += [job] * (word == "start")
            for before, after in pairwise(journal):
                require(
                    after[0] == "start" or before == ["start", *after[1:]], "turns overlapped", before, after
                )
        queued = {event["messageId"] for event in self.events["message.queued"]}
        require(len(queued) == len(self.events["message.queued"]), REPEATED, "a message.queued event")
        require(set(jobs) <= queued, RUNAWAY, "turns for no message", set(jobs) - queued)
        for message in queued:
            self._turns_of(message, jobs[message])

    def _turns_of(self, message, jobs):
        started, turns = (self.find(type, messageId=message) for type in ("turn.started", "turn.ended"))
        cut = [turn for turn in turns if turn["status"] == "interrupted"]
        final = [turn for turn in turns if turn["status"] in ("done", "failed")]
        removed = self.find("message.removed", messageId=message)
        require(len(turns) == len(started), LOST, "a turn's event", message)
        require(len(jobs) <= len(cut + final) and len(cut) <= 1 and len(final) <= 1, REPEATED, jobs, turns)
        require(final or removed, LOST, message, turns)
        if cut:
            require(self.excuses.use_any(jobs[:1]), LOST, "a turn was interrupted", jobs, turns)
            require(not final or "a second time" in started[-1]["prompt"], REPEATED, "in silence", started)
            self.counts["turns interrupted, and delivered again"] += 1
        if not final:
            require(removed[0]["reason"] != "closed", LOST, removed)
        elif final[0]["status"] == "failed":
            require(self.find("notice", kind="turn.failed", messageId=message), SILENT, final)
            too_late = self.costs.time_passed and re.search("timeout|could not be started", final[0]["error"])
            require(too_late or self.excuses.use_any(jobs[-1:]), LOST, "a turn failed", jobs, final)
            self.counts["turns failed, with a notice"] += 1
        else:
            output = [it["line"] for it in self.find("turn.output", messageId=message, stream="stdout")]
            whole = jobs and final[0]["reply"] == message and output in ([message], [message] * len(jobs))
            require(
                whole or self._dropped(jobs, messageId=message), LOST, "a turn's output", jobs, final, output
            )
            require(self.prompts[message] == started[-1]["prompt"], LOST, "the prompt of", message, jobs)
            require(not removed, "a message ran though it was removed", removed)
            self.counts["turns"] += 1

    def messages(self):
        for request in self.work.of_kind("message"):
            if queued := self.stored(request, "message.queued", text=request.tag):
                message = queued["messageId"]
                require(not request.reply or request.reply["id"] == message, REPEATED, request)
                if request.removal:
                    self.stored(request.removal, "message.removed", messageId=message)
                else:
                    require(not self.find("message.removed", messageId=message), LOST, request)

    def monitors(self):
        for request in self.work.of_kind("counter", "endless", "flood"):
            jobs = self.jobs_of(request)
            require(len(jobs) <= 1, REPEATED, "the command of", request)
            if request.kind == "flood":
                self._flood(request, jobs)
            elif started := self.stored(request, "monitor.started", description=request.tag):
                ends = self.find("monitor.ended", monitorId=started["monitorId"])
                require(len(ends) == 1, REPEATED if ends else SILENT, request, ends)
                (self._counter if request.kind == "counter" else self._endless)(request, ends[0], jobs)
                self.counts["monitors"] += 1
            elif jobs:
                require(self.excuses.use(jobs[0]), "a command ran though its monitor did not start", request)
                self.counts["commands that began, though their start failed"] += 1

    def _is_cut_short(self, end, jobs):
        """By harm to its job. A script that is deleted before the shell has opened it makes the shell exit."""
        if end["state"] != "lost" and (jobs or end["state"] != "exited"):
            return False
        require(self.excuses.use(jobs[0] if jobs else None), LOST, "a monitor", jobs, end)
        self.counts["monitors lost, with a follow-up or a notice"] += 1
        return True

    def _endless(self, request, end, jobs):
        if end["state"] == "stopped" or (self._is_cut_short(end, jobs) and end["state"] == "exited"):
            return
        require(self.find("notice", kind=f"monitor.{end['state']}", monitorId=end["monitorId"]), SILENT, end)

    def _lines(self, monitor, stream):
        return [event["line"] for event in self.find("monitor.line", monitorId=monitor, stream=stream)]

    def _counter(self, request, end, jobs):
        monitor, numbers = end["monitorId"], range(1, request.facts["lines"] + 1)
        stdout, stderr = self._lines(monitor, "stdout"), self._lines(monitor, "stderr")
        expected = [f"{number} {'é' if number % HIT_EVERY else 'hit'}" for number in numbers]
        counted = [
            line for line in stderr if line.isdigit()
        ]  # A shell whose directory is gone also says that.
        cut_short = self._is_cut_short(end, jobs) or self._dropped(jobs, monitorId=monitor)
        if cut_short or end["state"] == "timeout":
            require(end["state"] != "timeout" or self.costs.time_passed, "a timeout came too soon", end)
            # It may have been cut off in the middle of a line.
            require("\n".join(expected).startswith("\n".join(stdout)), LOST, jobs, end, stdout)
            require(counted == list(map(str, numbers[: len(counted)])), LOST, jobs, end, stderr)
        else:
            require((stdout, counted) == (expected, list(map(str, numbers))), LOST, jobs, end, stdout, stderr)
            require(end["exitCode"] == request.facts["status"], LOST, "the exit code", request, end)
        hits = [line for line in stdout if line.endswith("hit")]
        if (
            end["state"] == "lost"
        ):  # The last lines in its log may have gone with its folder before they were searched.
            require(end["lines"] <= len(stdout + stderr), REPEATED, "a count", jobs, end)
            del hits[end["matches"] :]
        else:
            require(end["lines"] == len(stdout + stderr), LOST, "a count", jobs, end)
        require(end["matches"] == len(hits), LOST, "a count", jobs, end)
        self.counts["lines"] += end["lines"]

        follow_ups = [event["messageId"] for event in self.find("message.queued", source=monitor)]
        prompts = [self.find("turn.started", messageId=message)[-1]["prompt"] for message in follow_ups]
        told = re.findall(
            r"^\| (\d+ hit)$", "".join(it.partition("\nThe command ")[0] for it in prompts), re.M
        )
        require(told == hits, LOST, "matches", end, told)
        require(
            len(re.findall("^The command (?!has been silent)", "".join(prompts), re.M)) == 1,
            SILENT,
            end,
            prompts,
        )
        too_soon = not self.costs.time_passed and any("printed nothing" in text for text in prompts)
        require(not too_soon, "a silence was reported too soon", end)

    def _flood(self, request, jobs):
        """Its log is trimmed to leave the disk room, so that has only its last lines."""
        if request.fate != "acknowledged":
            return
        rig, kept, trimmed, dropped = self.work.rig, [], False, False
        end = rig.client.show_monitor(request.reply["id"])
        for block in LogReader(Paths(rig.box.state), request.session).read():
            kept += map(int, re.findall(rb'"stream":"stdout","line":"(\d+) ', block))
            trimmed |= b'"type":"log.trimmed"' in block
            dropped |= b'"type":"log.dropped"' in block
        require(not kept or kept == list(range(kept[0], kept[-1] + 1)), LOST, "lines of the flood", jobs, end)
        if self._is_cut_short(end, jobs):
            told = self.find("notice", kind="monitor.lost", monitorId=end["id"])
            require(told or end["state"] == "exited", SILENT, end)
            return
        if dropped and self.excuses.use(jobs[0]):
            return
        last = request.facts["lines"]
        require(
            kept[-1:] == [last] and end["lines"] >= last, LOST, "the end of the flood", jobs, kept[-1:], end
        )
        require(trimmed and self.find("notice", kind="log.trimmed"), SILENT, "a trim")
        self.counts["lines of floods"] += last

    def goals(self):
        judged = [event["turnId"] for event in self.events["goal.evaluated"] if event["turnId"]]
        require(len(judged) == len(set(judged)), REPEATED, "a turn's verdict")
        for request in self.work.of_kind("goal"):
            if not (goal := self.stored(request, "goal.set", condition=request.tag)):
                require(not self.jobs_of(request), RUNAWAY, "the check of", request)
                continue
            goal = goal["goalId"]
            ends, verdicts = self.find("goal.ended", goalId=goal), self.find("goal.evaluated", goalId=goal)
            require(len(ends) == 1, REPEATED if ends else SILENT, request, ends)
            require(
                "replacedBy" in ends[0] or self.find("notice", kind="goal.ended", goalId=goal), SILENT, ends
            )
            answers = defaultdict(lambda: "0", enumerate(request.facts["answers"], 1))
            numbers = [re.match(r"\d+$", verdict["reason"], re.M) for verdict in verdicts]
            require(all(numbers), "a verdict came from a check that did not run", verdicts)
            runs = [int(number[0]) for number in numbers]
            words = [{"0": "met", "1": "unmet", "8": "pending"}[answers[run]] for run in runs]
            require(
                [verdict["verdict"] for verdict in verdicts] == words, LOST, "a verdict", request, verdicts
            )
            require(runs == sorted(set(runs)), REPEATED, "a verdict", request, runs)
            # The end of a goal may cut its last check short.
            jobs = self.jobs_of(request)
            spare = [job for run, job in enumerate(jobs, 1) if run not in runs]
            if ends[0]["reason"] in ("cleared", "expired") and spare[-1:] == jobs[-1:]:
                del spare[-1:]
            timed_out = self.costs.time_passed and self.find("notice", kind="goal.broken", goalId=goal)
            require(timed_out or all(map(self.excuses.use, spare)), REPEATED, "a check", request, runs, jobs)
            turns = len(self.find("message.queued", source=goal))
            require(turns <= words.count("unmet") <= ends[0]["maxTurns"], RUNAWAY, request, turns, words)
            self.counts.update({"goals": 1, "verdicts": len(verdicts)})

    def schedules(self):
        """The records of a schedule cover its slots, each once."""
        for request in self.work.of_kind("schedule"):
            fired = self.find("schedule.fired", schedule=request.tag)
            records = sorted(
                fired + self.find("schedule.skipped", schedule=request.tag), key=lambda it: it["firstSlot"]
            )
            require(not records or request.fate != "refused", "a refused request was carried out", request)
            if request.reply:
                require(
                    records and records[0]["firstSlot"] == request.reply["nextAt"], LOST, request, records[:1]
                )
                span = seconds(max(it["slot"] for it in records)) - seconds(records[0]["firstSlot"])
                slots = sum(record["count"] for record in records)
                require(slots == round(span / 60) + 1, "slots were lost or repeated", request, slots, records)
                require(len({it["slot"] for it in records}) == len(records), REPEATED, "a slot", records)
                self.counts["slots"] += slots
            queued = [event["messageId"] for event in self.find("message.queued", source=request.tag)]
            require(queued == [event["messageId"] for event in fired], REPEATED, "a firing", request)
