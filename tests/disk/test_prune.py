"""`sessions prune`: who may delete what, and that the space comes back."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import monitord
from tests.harness import until

MIB = 1 << 20


def ledger_size(box):
    return sum(path.stat().st_size for path in box.state.glob("ledger.sqlite3*"))


def add_closed_sessions(box, count, *, auto_vacuum=True, messages=1, size=32_000):
    """Copies of a real one. Version 0.1 made its ledger without `auto_vacuum`."""
    box.client.new_session("model", exec="true")
    box.client.send("model", "x" * size)
    box.turns("model", 1)
    box.client.close_session("model")
    until(lambda: box.events("model", "session.closed"))
    box.cli("daemon", "stop")
    with closing(sqlite3.connect(box.state / "ledger.sqlite3")) as db:
        db.row_factory = sqlite3.Row

        def copy(table, where, changes):
            row = dict(db.execute(f"SELECT * FROM {table} WHERE {where} = 'model'").fetchone())
            sql = f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})"
            db.executemany(sql, ([*(row | change).values()] for change in changes))

        ids = [f"closed{number}" for number in range(count)]
        copy("sessions", "id", ({"id": id} for id in ids))
        for table in ("messages", "turns"):
            same = {"seq": None, "key": None} if table == "messages" else {"seq": None}
            rows = (same | {"id": f"{id}-{it}", "session_id": id} for id in ids for it in range(messages))
            copy(table, "session_id", rows)
        db.commit()
        if not auto_vacuum:
            db.executescript("PRAGMA auto_vacuum=NONE; VACUUM")
    for id in ids:
        shutil.copytree(box.state / "sessions/model", box.state / "sessions" / id)
    return ["model", *ids]


@pytest.mark.parametrize(
    ("count", "options"),
    [(600, {}), (600, {"auto_vacuum": False}), (1, {"messages": 8000, "size": 2000})],
    ids=["many", "made by 0.1", "one huge"],
)
def test_prune_gives_the_space_back_and_serves_other_calls_meanwhile(one_box, count, options):
    box = one_box
    closed = add_closed_sessions(box, count, **options)
    box.client.new_session("open")
    assert ledger_size(box) > 15 * MIB
    kept = []
    with ThreadPoolExecutor(1) as pool, monitord.Client(box.state, env=box.env) as other:
        pruning = pool.submit(other.prune)
        while not pruning.done():
            kept.append(box.client.wake("open", "meanwhile", delay="1h")["id"])
        assert pruning.result() == closed
    assert len(kept) > 5
    assert (box.state / "ledger.sqlite3").stat().st_size < 2 * MIB
    box.kill_daemon()
    assert [message["id"] for message in box.client.list_queue("open")] == kept
    assert [path.name for path in (box.state / "sessions").iterdir()] == ["open"]


@pytest.mark.parametrize("auto_vacuum", [True, False])
def test_prune_gives_the_space_back_on_a_full_disk(make_disk, auto_vacuum):
    disk = make_disk(128 * MIB)
    closed = add_closed_sessions(disk.box, 300, auto_vacuum=auto_vacuum)
    assert ledger_size(disk.box) > 9 * MIB
    disk.fill_and_keep_writing()
    assert disk.box.client.prune() == closed
    assert (disk.box.state / "ledger.sqlite3").stat().st_size < MIB


def test_prune_deletes_only_the_notices_that_were_read(one_box):
    box = one_box
    for session in ("read", "unread"):
        box.client.new_session(session, exec="exit 1")
        box.client.send(session, "fail")
        box.turns(session, 1)
        box.client.close_session(session)
    box.cli("notices", "--session", "read")

    def left():
        box.client.prune()
        return [notice["sessionId"] for notice in box.client.call("notices", peek=True)]

    until(lambda: left() == ["unread"])


def test_an_automatic_caller_prunes_only_what_it_made_and_no_brake_counts(one_box):
    box = one_box
    box.client.new_session("theirs")
    box.client.close_session("theirs")
    script = """
        monitord sessions new --id idle >&2; monitord sessions new --id counted --exec cat >&2
        monitord sessions send counted go >&2; monitord sessions wait counted >&2
        monitord sessions close idle >&2; monitord sessions close counted >&2
        monitord logs idle --follow >&2; monitord logs counted --follow >&2
        env -u MONITORD_SESSION_ID -u MONITORD_JOB -u MONITORD_MESSAGE_ID monitord sessions prune --json
    """
    box.client.new_session("maker", exec=script)
    box.client.send("maker", "go")
    assert box.turns("maker", 1)[0]["reply"].split() in (['["idle"]'], ["[", '"idle"', "]"])
    assert box.client.prune() == ["theirs", "counted"]
