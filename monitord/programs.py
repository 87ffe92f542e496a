"""Picks the programs that monitord runs on its own account.

They run outside any sandbox, so none may be a file that a session could have written or redirected. Paths are plain
strings, because the CLI imports this module.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

# Package managers come first, since macOS's own bash is from 2007.
_SYSTEM_FOLDERS = (
    *("/opt/homebrew/bin", "/opt/local/bin", "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"),
    *("/run/wrappers/bin", "/run/current-system/sw/bin", "/nix/var/nix/profiles/default/bin"),
    *("/run/current-system/profile/bin", "/home/linuxbrew/.linuxbrew/bin"),
)
_READ_ONLY_STORES = ("/nix/store/", "/gnu/store/")
_MAX_LINKS = 40  # The kernel gives up after as many.

# With these variables git fetches nothing and starts no helper, whatever a repository's own config says.
INERT_GIT = {
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_CONFIG_PARAMETERS": "'core.fsmonitor=false' 'core.hooksPath=/dev/null' 'log.showSignature=false'",
}


def find(name: str, path: str | None, writable: Collection[str]) -> str | None:
    """The first `name` on `path` that cannot be changed by writing in the `writable` folders."""
    for folder in trusted_path(path, writable).split(os.pathsep):
        if is_executable(found := os.path.join(folder, name)) and not is_exposed(found, writable):
            return found
    return None


def system(name: str) -> str | None:
    """A tool such as bash or bwrap, from the system's own folders. No caller's PATH has a say."""
    return find(name, system_path(), ())


def system_path() -> str:
    """The folders that `system` searches, as a PATH."""
    import pwd

    folders = list(_SYSTEM_FOLDERS)
    with suppress(KeyError):  # A container's user may have no name.
        folders.append(f"/etc/profiles/per-user/{pwd.getpwuid(os.getuid()).pw_name}/bin")
    # A Nix or Guix shell has its tools in the store, where no user can change them.
    own = map(os.path.normpath, os.environ.get("PATH", "").split(os.pathsep))
    folders += [folder for folder in own if folder.startswith(_READ_ONLY_STORES)]
    return os.pathsep.join(filter(os.path.isdir, folders))


def trusted_path(path: str | None, writable: Collection[str]) -> str:
    """`path` without its relative and exposed entries, for a program that looks up others. It is never empty."""
    kept = [folder for folder in (path or "").split(os.pathsep) if not is_exposed(folder, writable)]
    return os.pathsep.join(kept) or system_path()


def project_folders(cwd: str, home: str | None = None) -> list[str]:
    """What any agent that works in `cwd` can write: that directory, and each repository around it.

    The home folder and those above it are left out, since a person's own programs are installed there. Where a
    sandbox does let a session write them, its writable roots say so.
    """
    home = os.path.join(os.path.realpath(home or os.path.expanduser("~")), "")
    found: list[str] = []
    folder = start = os.path.realpath(cwd)
    while not home.startswith(os.path.join(folder, "")):
        if folder == start or os.path.lexists(os.path.join(folder, ".git")):
            found.append(folder)
        folder = os.path.dirname(folder)
    return found


def is_exposed(path: str, writable: Collection[str]) -> bool:
    """Whether writing in the `writable` folders could change what `path` names, through any link on its way.

    A relative path is always exposed, since it depends on the directory.
    """
    if not os.path.isabs(path):
        return True
    # Inodes see through bind mounts and case-insensitive names. Names cover what does not exist yet.
    roots = {mark for root in writable for mark in _marks(os.path.realpath(root))}
    return any(not roots.isdisjoint(_marks(step)) for step in _steps(path))


def is_executable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _marks(path: str) -> list[object]:
    try:
        found = os.lstat(path)
    except OSError:
        return [path]
    return [path, (found.st_dev, found.st_ino)]


def _steps(path: str) -> Iterator[str]:
    """Each folder, link and file that the kernel visits as it resolves an absolute path."""
    here, ahead, links = "/", path.split("/")[::-1], 0
    yield here
    while ahead and links <= _MAX_LINKS:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        yield step
        try:
            target = os.readlink(step)
        except OSError:
            here = step
        else:
            here, links = "/" if os.path.isabs(target) else here, links + 1
            ahead += target.split("/")[::-1]
