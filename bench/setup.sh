#!/bin/sh
# Puts the benchmark's peers under .tools/bench, unless they are there or on PATH. Needs no root.
# A peer that cannot be had is reported, and the table shows it as missing.
set -u
root="$(cd "$(dirname "$0")/.." && pwd)"
dest="$root/.tools/bench"
mkdir -p "$dest/bin"
# Keep in step with PEER_PATH in rig.py.
PATH="$dest/bin:$dest/python/bin:$dest/npm/node_modules/.bin:$PATH"

has() { command -v "$1" >/dev/null; }

# from_conda_forge PACKAGE PROGRAM...
from_conda_forge() {
    has micromamba || return 1
    package="$1"
    shift
    micromamba create --quiet --yes --prefix "$dest/$package" --channel conda-forge "$package" || return 1
    for program; do ln -sf "../$package/bin/$program" "$dest/bin/$program"; done
}

# from_debian PACKAGE PROGRAM: unpacks the package and the libraries that the system lacks.
from_debian() (
    has apt-get || return 1
    work="$(mktemp -d)" || return 1
    trap 'rm -rf "$work"' EXIT
    # Package lists of our own, because the system's may be empty and only root can refresh them.
    mkdir -p "$work/lists/partial" "$work/debs"
    cd "$work/debs" || return 1
    apt() { apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o APT::Sandbox::User="$(id -un)" "$@"; }
    apt update || return 1
    needed="$(apt --simulate --no-install-recommends install "$1" | awk '$1 == "Inst" { print $2 }')"
    # shellcheck disable=SC2046,SC2086
    apt download $(printf '%s\n' "$1" $needed | sort -u) || return 1
    for deb in ./*.deb; do dpkg-deb --extract "$deb" "$dest/$1" || return 1; done
    cat >"$dest/bin/$2" <<WRAPPER
#!/bin/sh
root="\${0%/*}/../$1"
for folder in "\$root"/usr/lib/*-linux-* "\$root"/lib/*-linux-*; do libraries="\$folder:\${libraries:-/usr/lib}"; done
LD_LIBRARY_PATH="\$libraries" exec "\$root/usr/bin/$2" "\$@"
WRAPPER
    chmod +x "$dest/bin/$2"
)

# An environment of their own, so that neither side's start-up pays for the other's packages.
python_peers() {
    "$dest/python/bin/python" -c 'import apscheduler, sqlalchemy, supervisor' 2>/dev/null && return
    "$root/.venv/bin/python" -m venv --clear "$dest/python" &&
        "$dest/python/bin/python" -m pip install --quiet --disable-pip-version-check \
            'supervisor>=4.3,<5' 'apscheduler>=3.11.4,<4' 'sqlalchemy>=2.1.11,<3'
}

from_npm() { "$root/scripts/require-node.sh" && npm install --silent --no-audit --no-fund --prefix "$dest/npm" "$1"; }

missing() { echo "$1 could not be installed, so the benchmark will show it as missing." >&2; }

has s6-log || from_debian s6 s6-log || missing s6-log
has jq || from_debian jq jq || from_conda_forge jq jq || missing jq
has pueued || from_conda_forge pueue pueue pueued || missing pueue
has pm2 || from_npm pm2@7 || missing pm2
"$root/tests/fleet/setup.sh" || missing PostgreSQL
python_peers || missing "supervisor or APScheduler"
