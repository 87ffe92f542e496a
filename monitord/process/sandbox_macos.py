"""A sandbox as a profile for macOS's sandbox-exec. Of the rules in a profile, the last that matches decides."""

import os

from monitord.process.sandbox_paths import Rules, access, upwards

# Other Mach services stay closed, as launchd and Apple events would start programs outside the sandbox.
_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read file-read* ipc-posix-sem ipc-posix-shm pseudo-tty user-preference-read)
(allow signal process-info* (target same-sandbox))
(allow file-write-data file-ioctl (regex #"^/dev/(null|zero|ptmx|dtracehelper|fd/[0-9]+)$"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo" "com.apple.system.logger"
  "com.apple.system.notification_center" "com.apple.bsd.dirhelper" "com.apple.logd"))"""

_OPEN_BASE = """\
(version 1)
(allow default)
(deny file-write* (require-not (subpath "/dev")))
(deny network* (remote ip))"""

_NETWORK = """\
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow system-socket)
(allow mach-lookup (global-name "com.apple.SecurityServer" "com.apple.trustd.agent" "com.apple.networkd"
  "com.apple.ocspd" "com.apple.SystemConfiguration.configd" "com.apple.SystemConfiguration.DNSConfiguration"))"""

_RULES = {
    "write": "(allow file-read* file-write* (subpath {0}))",
    "read": "(deny file-write* (subpath {0}))",
    "none": "(deny file-read* file-write* (subpath {0}))",
    "fixed": "(deny file-write-unlink (literal {0}))",
}


def plan(rules: Rules, *, network: bool, system_access: bool = False) -> dict[str, object]:
    """What `sandbox_main.py` needs to start sandbox-exec. Paths are parameters, so none is read as a rule."""
    # Renaming a folder would take the protected paths in it out of their rules.
    fixed = {
        folder
        for path, allowed in rules.items()
        if allowed != "write"
        for folder in upwards(os.path.dirname(path))
        if access(rules, folder) == "write"
    }
    entries = [*rules.items(), *((folder, "fixed") for folder in sorted(fixed))]
    lines = [_RULES[kind].format(f'(param "P{number}")') for number, (_, kind) in enumerate(entries)]
    profile = "\n".join([_OPEN_BASE if system_access else _BASE, *[_NETWORK] * network, *lines])
    parameters = [f"-DP{number}={path}" for number, (path, _) in enumerate(entries)]
    return {"sandbox_exec": ["/usr/bin/sandbox-exec", "-p", profile, *parameters]}
