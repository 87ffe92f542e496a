"""The socket methods behind `monitord mcp`: which tools a caller is offered, and calling one."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import anyio
import msgspec

from monitord.agents.part import Agents
from monitord.daemon.monitor_tools import MonitorTools
from monitord.daemon.session_tools import SessionTools, why_unwakeable
from monitord.errors import MonitordError, NotFound, Refused
from monitord.sessions.caller import Caller
from monitord.sessions.model import Json, Session
from monitord.sessions.operations import Operation, Params, operation
from monitord.sessions.part import Part


class List(Params, frozen=True):
    agent: str | None = None  # The kind of agent that asks. It may have no conversation yet.


class Await(List, frozen=True):
    names: frozenset[str] = frozenset()


class Call(Params, frozen=True):
    name: str
    arguments: Json = {}  # noqa: RUF012


def _plain(field: Json) -> Json:
    """`X or null` as plain X. Some model APIs refuse the union, and leaving a field out says the same."""
    field = {key: value for key, value in field.items() if (key, value) != ("default", None)}
    kinds = [kind for kind in field.pop("anyOf", ()) if kind != {"type": "null"}]
    if len(kinds) == 1:
        return {**kinds[0], **field}
    return {**field, "anyOf": kinds} if kinds else field


@cache
def input_schema(params: type) -> Json:
    (root,), structs = msgspec.json.schema_components([params])
    schema = structs.pop(root["$ref"].rpartition("/")[2])
    return {
        "type": "object",
        "properties": {name: _plain(field) for name, field in schema["properties"].items()},
        "required": schema["required"],
        "additionalProperties": False,
        **({"$defs": structs} if structs else {}),
    }


def _described(tool: Operation) -> Json:
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": input_schema(tool.params),
        # Codex asks the person first only about a tool that has these hints.
        "annotations": {
            "readOnlyHint": tool.read_only,
            "destructiveHint": tool.runs_commands,
            "openWorldHint": tool.runs_commands,
        },
    }


def _in_its_terms(text: str, tool: Operation) -> str:
    """Operations speak of `--on-line` where the tool has `on_line`. Quoted values and commands stay."""
    fields = input_schema(tool.params)["properties"]

    def rename(found: re.Match[str]) -> str:
        name = (found[1] or found[2] or "").lower().replace("-", "_")
        return name if name in fields else found[0]

    return re.sub(r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|--([a-z][a-z-]*)|^(MESSAGE)\b""", rename, text)


class Tools(Part):
    def apis(self) -> Iterable[object]:
        return self, SessionTools(self.core), MonitorTools(self.core)

    def _allowed(self, name: str, caller: Caller) -> bool:
        return all(part.offers(name, caller) for part in self.core.parts)

    def _offered(self, params: List, caller: Caller) -> list[Operation]:
        """An agent lists tools whenever it starts, so this adopts no session."""
        core = self.core
        if named := core.sessions.claimed_id(caller):
            session = core.sessions.find(named) if named.isascii() else None
            wakeable = bool(session and not why_unwakeable(core, session))
        else:
            wakeable = params.agent in core.runners
        return [
            tool
            for name, tool in sorted(core.operations.tools.items())
            if (wakeable or name != "schedule_event") and self._allowed(name, caller)
        ]

    @operation("tools.list")
    def list_tools(self, params: List, caller: Caller) -> list[Json]:
        return [_described(tool) for tool in self._offered(params, caller)]

    @operation("tools.wait", waits=True)
    async def wait(self, params: Await, caller: Caller) -> list[str]:
        """Return the names of the caller's tools, once they are not `names`."""
        while (names := {tool.name for tool in self._offered(params, caller)}) == params.names:
            await self.core.operations.next_change.wait()
        return sorted(names)

    def _filled_in(self, caller: Caller, session: Session | None) -> Caller:
        """MCP servers get a reduced environment, which must not take the place of the session's whole one."""
        if not session:
            return caller
        withheld = self.core.part(Agents).conversations.withheld_from_servers(session)
        held = {**withheld, **self.core.environments.held.get(session.id, {})}
        return replace(caller, env={**held, **(caller.env or {})}) if held else caller

    @operation("tools.call", waits=True)
    async def call(self, params: Call, caller: Caller) -> Any:
        core = self.core
        if not (tool := core.operations.tools.get(params.name)):
            raise NotFound(
                f"There is no tool {params.name[:80]!r}.", "Its module may be disabled. List the tools again."
            )
        if not self._allowed(tool.name, caller):
            raise Refused(f"The tool {tool.name} is not offered to this session.", "List the tools again.")
        arguments = tool.parse(params.arguments)
        caller = self._filled_in(caller, core.sessions.of_caller(caller, refresh=False))
        # A call that is cut short by a restart is sent again, so only one that changes nothing may be.
        with anyio.CancelScope(shield=not tool.read_only):
            try:
                result = tool.handler(arguments, caller)
                return await result if inspect.isawaitable(result) else result
            except MonitordError as error:
                cause, fix = _in_its_terms(error.cause, tool), error.fix and _in_its_terms(error.fix, tool)
                raise type(error)(cause, fix) from None
