"""The soak: real work on a real daemon, under one fault after another.

It goes in rounds. While `work.py` makes requests, `faults.py` injects faults. Then `finish.py` lets all of it end,
`audit.py` compares what the daemon acknowledged and logged with what the commands themselves wrote down, and
`leaks.py` looks for what is left. The soak starts one daemon, and never starts or continues a process of monitord's
after that.
"""
