"""`next_message`: takes a message so that neither a crash nor a cancellation loses it."""

from typing import Any

from monitord.client.connection import Connection
from monitord.client.results import Json


class Taker:
    def __init__(self) -> None:
        # By session, as the caller named it: what was being confirmed when a call failed or was cancelled.
        # The daemon may have recorded those as taken, so the next call returns them.
        self._unreturned: dict[str, list[Json]] = {}

    async def calling(self, connection: Connection, method: str, params: Json) -> Any:
        """`Connection.calling`, which for `sessions.next` also confirms the message before it is returned."""
        if method != "sessions.next" or "confirm" in params:
            return await connection.calling(method, params)
        name = str(params.get("session"))
        while True:
            try:
                message = self._unreturned[name].pop(0)
            except LookupError:
                message = await connection.calling(method, {**params, "confirm": "before"})
            try:
                turn = {"session": message["sessionId"], "id": message["turnId"]}
                if await connection.calling("sessions.confirm", turn):
                    return {**message, "state": "done"}
            except BaseException:
                self._unreturned.setdefault(name, []).append(message)
                raise
