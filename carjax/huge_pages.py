"""Huge pages for a process of carjax's own.

On a CPU, XLA asks the system for a step's working memory anew at every step. Getting gigabytes in
pages of 4 kB takes up to half of the step.
"""

import os
import sys

TUNABLES, HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """The C library reads this setting only as a program starts. A user's own choice stands."""
    settings = os.environ.get(TUNABLES, "")
    # Not so under a notebook's %run, where the process is the notebook's.
    began_here = sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] == sys.argv[1:]
    if sys.platform == "linux" and began_here and HUGE_PAGES not in settings:
        os.environ[TUNABLES] = f"{settings}:{HUGE_PAGES}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
