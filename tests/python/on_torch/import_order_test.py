import subprocess
import sys

import pytest
from samples import SCRIPTS


@pytest.mark.parametrize("order", ["blockmap._native torch", "torch blockmap._native"])
def test_either_may_be_imported_first(order):
    words = [sys.executable, SCRIPTS / "import_order.py", *order.split()]
    assert subprocess.check_output(words, text=True, timeout=120) == "[0.5, 0.5]\n"
