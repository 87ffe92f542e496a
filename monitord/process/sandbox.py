"""What a sandboxed agent's own commands may do."""

import msgspec


class Sandbox(msgspec.Struct, frozen=True, kw_only=True):
    """Paths are absolute. It is stored with whatever runs in it, so a new field needs a default."""

    writable: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()  # Within `writable`, such as .git. They may not exist yet.
    unreadable: tuple[str, ...] = ()
    network: bool = False
