"""`%load_ext ferrolane`, and the `%%ferrolane.profile` cell magic."""

import os
from typing import Any

from .._patching.install import install, uninstall
from .profile import RunningTotals

# FERROLANE_ENABLED as the user had it, for each shell that has the extension loaded.
_enabled_before: dict[int, str | None] = {}


def load_ipython_extension(shell: Any) -> None:
    def profile_cell(line: str, cell: str) -> None:
        """Run the cell, and print where its time went."""
        totals = RunningTotals()
        with totals.recording():
            outcome = shell.run_cell(cell)
        print(totals)
        if not outcome.success:
            from IPython.core.error import UsageError

            # The traceback has been shown. This only keeps later cells from running.
            raise UsageError("the profiled cell failed")

    _enabled_before.setdefault(id(shell), os.environ.get("FERROLANE_ENABLED"))
    os.environ["FERROLANE_ENABLED"] = "1"
    install()
    shell.register_magic_function(profile_cell, "cell", "ferrolane.profile")


def unload_ipython_extension(shell: Any) -> None:
    os.environ.pop("FERROLANE_ENABLED", None)
    if (before := _enabled_before.pop(id(shell), None)) is not None:
        os.environ["FERROLANE_ENABLED"] = before
    uninstall()
