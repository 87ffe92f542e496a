"""`monitord workflow …`"""

from typing import Any

from monitord.cli.command import Command, Context, arg, flag
from monitord.cli.goals import sandbox_text
from monitord.cli.render import fields, table, when
from monitord.cli.sessions import RUNNER_ARGUMENTS
from monitord.text import plural

_REF = arg("name", "a workflow; without @VERSION, its latest", "NAME[@VERSION]")
_RUN = arg("id", "the run's id", "RUN_ID")
_RUNNER_KEYS = ("agent", "exec", "runner", "model", "agentArgs", "cwd", "maxTurnsPerHour", "turnTimeout")


def _published(it: dict[str, Any]) -> str:
    ref = f"{it['name']}@{it['version']}"
    return (
        f"Published {ref}, with {plural(it['stepCount'], 'step')}." if it["new"] else f"{ref} is unchanged."
    )


def _list(workflows: list[dict[str, Any]]) -> str:
    rows = (
        (it["name"], it["version"], it["stepCount"], when(it["publishedAt"]), it["description"])
        for it in workflows
    )
    return table(("NAME", "VERSION", "STEPS", "PUBLISHED", "DESCRIPTION"), rows, "No workflows.")


def _show(it: dict[str, Any]) -> str:
    newer = f" (the latest is {it['latestVersion']})" if it["latestVersion"] != it["version"] else ""
    return fields(
        {
            "workflow": f"{it['name']}@{it['version']}{newer}",
            "description": it["description"],
            "published": f"{when(it['publishedAt'])}, from {it['file']}",
            **{key: it.get(key) for key in _RUNNER_KEYS},
            **{
                f"step {number}": [f"{key}: {value}".rstrip() for key, value in step.items()]
                for number, step in enumerate(it["steps"], 1)
            },
        }
    )


def _run(run: dict[str, Any]) -> str:
    steps = {
        f"step {number}": [
            f"{step['state']}, {step['title']}",
            *filter(None, [(step["output"] or "").rstrip()]),
        ]
        for number, step in enumerate(run["steps"], 1)
    }
    return fields(
        {
            "run": run["id"],
            "workflow": f"{run['workflow']}@{run['version']}",
            "state": run["state"],
            "because": run["error"],
            "session": run["sessionId"],
            "schedule": run["schedule"],
            "sandbox": sandbox_text(run),
            "held": run.get("heldBecause"),
            **steps,
        }
    )


def _runs(context: Context) -> None:
    runs = context.call("workflow.runs", **context.params)
    if context.json:
        return context.show(runs)
    if len(runs) == 1 and runs[0]["id"] == context.args.name:
        return print(_run(runs[0]))
    rows = (
        (
            *(it["id"], f"{it['workflow']}@{it['version']}", it["state"], f"{it['step']}/{it['stepCount']}"),
            *(when(it["startedAt"]), it["sessionId"], it["error"]),
        )
        for it in runs
    )
    print(table(("ID", "WORKFLOW", "STATE", "STEP", "STARTED", "SESSION", "ERROR"), rows, "No runs."))


def _start(context: Context) -> int:
    waits = context.params.pop("wait", False)
    run = context.call("workflow.run", **context.params)
    if waits:
        run = context.call("workflow.wait", id=run["id"])
    context.show(run)
    return int(waits and run["state"] != "done")


COMMANDS = [
    Command(
        "workflow publish",
        "make an immutable version from a TOML file",
        "monitord workflow publish release.toml",
        [arg("file", "the workflow's file", "FILE")],
        show=_published,
    ),
    Command("workflow list", "list the workflows", "monitord workflow list", show=_list),
    Command(
        "workflow show", "show one version's steps", "monitord workflow show release@1", [_REF], show=_show
    ),
    Command(
        "workflow run",
        "start a run, in a new session unless one is named",
        "monitord workflow run release --wait",
        [
            _REF,
            arg("--session", "carry it out in this session", "S"),
            *RUNNER_ARGUMENTS,
            arg("--message", "add this to the first prompt, and give it to commands on stdin", "TEXT"),
            arg("--key", "with a key that the workflow has seen, return that run and start nothing", "K"),
            flag("--no-sandbox", "run its commands and checks outside the agent's sandbox"),
            flag("--wait", "wait for its end, and exit with 1 unless it is done"),
        ],
        show=_run,
        run=_start,
    ),
    Command(
        "workflow runs",
        "list runs, or show one",
        "monitord workflow runs release",
        [
            arg("name", "only this workflow's, or this one run", "NAME|RUN_ID", nargs="?"),
            arg("--limit", "only the latest N (default: 100)", "N", type=int),
        ],
        run=_runs,
    ),
    Command(
        "workflow wait",
        "wait for a run's end",
        "monitord workflow wait run_5f3a9c0e1b2d4a68 --timeout 1h",
        [_RUN, arg("--timeout", "give up after this long, with exit status 124", "D")],
        show=_run,
    ),
    Command(
        "workflow cancel",
        "stop a run, and the command or goal of its step",
        "monitord workflow cancel run_5f3a9c0e1b2d4a68",
        [_RUN],
        show=_run,
    ),
]
