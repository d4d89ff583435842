import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, sys
from carjax.huge_pages import restart_with_huge_pages
{}
restart_with_huge_pages()
print(os.environ.get("GLIBC_TUNABLES"), sys.argv[1:], input())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It is a setting of glibc's.")
@pytest.mark.parametrize(
    ("before", "inside", "after"),
    [
        ("", "", "glibc.malloc.hugetlb=1"),
        ("glibc.malloc.arena_max=2", "", "glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "", "glibc.malloc.hugetlb=0"),
        ("", "sys.orig_argv = ['python', '-m', 'a_notebook']", ""),
    ],
)
def test_a_restart_keeps_arguments_input_and_the_users_settings(before, inside, after):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT.format(inside), "a b"],
        env=os.environ | {"GLIBC_TUNABLES": before},
        input="typed",
        text=True,
    )
    assert output == f"{after} ['a b'] typed\n"


@pytest.mark.parametrize("flag", [["-m", "pdb"], ["-mpdb"]])
def test_a_debugger_keeps_its_breakpoints(tmp_path, flag):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(""))
    output = subprocess.check_output(
        [sys.executable, *flag, script],
        env=os.environ | {"GLIBC_TUNABLES": ""},
        input="break 6\ncontinue\nquit\n",
        text=True,
    )
    assert "-> print(" in output
