"""A virtual environment that is made in an instant, because it borrows its libraries from the tests' own."""

import sysconfig
import venv
from pathlib import Path


def borrowing_venv(folder):
    """Returns its Python and its site-packages, in which there is no monitord yet."""
    venv.create(folder, symlinks=True)
    (packages,) = Path(folder).glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return Path(folder) / "bin/python", packages
