"""Several machines, through procrastinate on PostgreSQL.

In the daemon: `part`, `outbox`, `inbox`, `assignments`, `leases` and `tables`. They never touch the database.
In `fleet join` and the other commands: `worker`, `slots`, `mail`, `jobs`, `hosts` and `database`.
In a process of its own: `guard`. All share `model`, `lease` and `settings`.
"""
