"""Huge pages for a process of carjax's own.

On a CPU, XLA asks the system for a step's working memory anew at every step. Getting gigabytes in
pages of 4 kB takes up to half of the step.
"""

import os
import re
import sys

TUNABLES, HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """Restarts the process with huge pages, which the C library reads only as a program starts.

    A user's own setting is kept.
    """
    settings = os.environ.get(TUNABLES, "")
    if sys.platform == "linux" and HUGE_PAGES not in settings and not _runs_inside_a_tool():
        os.environ[TUNABLES] = f"{settings}:{HUGE_PAGES}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _runs_inside_a_tool() -> bool:
    """Whether a debugger, a profiler or a notebook runs this program, and would lose its state."""
    start = len(sys.orig_argv) - len(sys.argv)  # Where Python's command line names the program.
    has_other_arguments = sys.orig_argv[start + 1 :] != sys.argv[1:]
    # Only Python's own flags may come first, as in `python -u -m carjax`, and not `-m pdb`.
    has_wrapper = not all(re.fullmatch(r"-[A-Za-z]{1,2}", w) for w in sys.orig_argv[1:start])
    return has_other_arguments or has_wrapper or sys.gettrace() is not None
