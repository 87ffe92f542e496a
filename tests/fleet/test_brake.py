"""What a session or a job sends across hosts is never a person's, and stays under a brake."""

from tests.harness import until


def test_a_job_that_submits_a_job_is_braked(fleet):
    a = fleet.host("a")
    a.profiles(work="env -u MONITORD_SESSION_ID -u MONITORD_JOB monitord fleet submit --profile work again")
    a.configure((a.state / "config.toml").read_text() + "max_turns_per_hour = 2\n")
    a.join().submit("first")
    a.notice("brake")
    turns = [it for job in a.client.call("sessions.list") for it in a.events(job["id"], "turn.started")]
    assert sorted(it["origin"] for it in turns) == ["send", "send", "user"]


def test_what_a_command_with_no_session_sends_is_automatic(fleet):
    a, b = fleet.host("a"), fleet.host("b")
    b.profiles(work="true")
    b.client.new_session(id="s")
    notify = (
        "mkdir ~/once && monitord sessions send b/s hello && monitord fleet submit --profile work x; true"
    )
    a.configure(f'notify = "{notify}"\n')
    for host in [a.start_worker(), b.start_worker()]:
        host.wait_for("joined")
    a.client.call("fleet.host.warn", text="anything", once="x")
    ((job,),) = until(lambda: fleet.query("SELECT id FROM jobs WHERE state = 'done'"))
    assert [it["origin"] for it in until(lambda: b.queued("s"))] == ["send"]
    assert [it["origin"] for it in b.events(job, "turn.started")] == ["send"]
