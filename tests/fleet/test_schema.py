"""A database that was made for an older procrastinate, or a newer one."""

from pathlib import Path

import pytest
from procrastinate.schema import SchemaManager
from psycopg.types.json import Jsonb

from monitord.fleet import schema
from monitord.fleet.database import new_job
from monitord.fleet.model import Letter, Submission
from tests.harness import until

MIGRATIONS = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))
SHAPE = """
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'monitord'::regnamespace
UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'monitord'
UNION SELECT concat_ws(' ', table_name, column_name, udt_name) FROM information_schema.columns
    WHERE table_schema = 'monitord'
"""


def make_format_1(fleet, before):
    """As monitord 0.1 made it, with procrastinate's schema as its own migrations had it `before` some name."""
    fleet.query("CREATE SCHEMA monitord")
    for path in MIGRATIONS:
        if path.name < before:
            fleet.query(path.read_text())
    fleet.query(schema._TABLES)


def put(fleet, job):
    query = "INSERT INTO procrastinate_jobs (queue_name, task_name, args) VALUES (%s, %s, %s) RETURNING id"
    return fleet.query(query, job.queue, job.task_name, Jsonb(job.task_kwargs))[0][0]


def test_init_migrates_a_database_of_procrastinate_3_10_with_all_that_waits_in_it(bare_fleet):
    fleet = bare_fleet
    make_format_1(fleet, "03.11")
    times = {"run_at": 1e9, "created_at": 1e9, "conversation": "c"}
    letter = Letter(key="k", id=f"msg_{0:016}", session="s", origin="user", text="from before", **times)
    put(fleet, new_job("host:a", "monitord.deliver", [letter], sender="b", to="a", count=1))
    job = Submission(key="job_1", pool="default", profile="work", text="old job", conversation="c")
    job_id = put(fleet, new_job("pool:default:work", "monitord.start", job))
    fleet.query(
        "INSERT INTO jobs (id, job_id, pool, profile) VALUES ('job_1', %s, 'default', 'work')", job_id
    )
    a = fleet.host("a")
    a.profiles(work="cat > prompt")
    a.client.new_session(id="s")

    said = a.cli("fleet", "status", status=1).stderr
    a.start_worker().wait_for("waiting")
    for text in (said, a.output.read_text(), a.notice("fleet.worker")["text"]):
        assert "`monitord fleet init` once, to migrate it" in text and "address" not in text

    assert "Migrated" in a.cli("fleet", "init").stdout
    assert a.json("fleet", "init") == {"created": False, "migrations": []}
    until(lambda: fleet.job("job_1") == ("done", "a", 1))
    assert "old job" in (a.cwd / "prompt").read_text()
    assert [it["text"] for it in until(lambda: a.queued("s"))] == ["from before"]
    new = a.submit("new job")
    until(lambda: fleet.job(new) == ("done", "a", 1))


def test_every_stage_of_a_migration_by_hand_ends_in_the_same_schema(bare_fleet):
    fleet, shapes = bare_fleet, []
    a = fleet.host("a")
    for stage in [path.name for path in MIGRATIONS if "03.11" < path.name < "03.13"]:
        fleet.query("DROP SCHEMA IF EXISTS monitord CASCADE")
        make_format_1(fleet, stage)
        assert a.json("fleet", "init")["migrations"]
        shapes.append(set(fleet.query(SHAPE)))
    assert len(shapes) > 1 and all(shape == shapes[0] for shape in shapes)


@pytest.mark.skipif(MIGRATIONS[-1].name > "03.13", reason="procrastinate has changed its schema since 3.12")
def test_a_database_of_format_1_that_is_up_to_date_needs_no_init(bare_fleet):
    make_format_1(bare_fleet, "03.13")
    bare_fleet.joined("a")


def test_a_worker_does_not_wait_for_what_cannot_pass(fleet):
    a = fleet.host("a")
    wrong = {"MONITORD_FLEET_DSN": fleet.dsn + "x"}
    assert "does not exist" in a.cli("fleet", "join", "--name", "a", env=wrong, status=1).stderr
    a.join()
    fleet.query("INSERT INTO migrations VALUES ('99.01.00_01_pre_future.sql')")
    fleet.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'monitord'")
    assert a.worker.wait() == 1
    a.worker = None
    for text in (a.notice("fleet.worker")["text"], a.cli("fleet", "init", status=1).stderr):
        assert "procrastinate 99.1, which is newer" in text
