"""Values of parameters that a shell, an engine or a template would be likely to change."""

import os
import random
import re

CHOSEN = [
    "hdfs://node:9000/a:b",
    "0,1,",
    " two  spaces ",
    "",
    ":",
    "--",
    'it\'s "quoted"',
    "$(echo expanded) `echo expanded` $HOME ${HOME}",
    "$(POD_IP) $$(POD_IP) $$$(POD_IP) $(JOB_COMPLETION_INDEX) $$ $",
    "one\ntwo\r\n\n",
    "\n#SBATCH --ntasks=99\n",
    "a\\b \\n \\\n \\\\ \\, \\\\,",
    "ends in \\",
    "* ? [a] {a,b} ~ ; & | < > ! # %j %t",
    "\t\x01\x1b[0m\x7f",
    "数字 цифры أرقام अंक 🔢 e\u0301 \u2028",
]
PIECES = [*":,\\ '\"$`()\n\r\t#%{}*;=-aé数", "$(", "$$", "$(POD_IP)", "\\,"]
# As Python holds bytes that are not UTF-8.
NOT_UTF8 = [os.fsdecode(b"\xff"), os.fsdecode(b"\xc3("), os.fsdecode(b"\x81")]


def awkward_values(only_utf8, seed=0):
    dice = random.Random(seed)
    pieces = PIECES if only_utf8 else PIECES + NOT_UTF8
    return CHOSEN + ["".join(dice.choices(pieces, k=dice.randint(1, 12))) for _ in range(100)]


def as_params(values):
    """The text of --params for a dictionary. Backslashes are doubled only before a comma."""

    def escaped(value):
        return re.sub(r"(\\*)(,|\Z)", lambda m: m[1] * 2 + ("\\," if m[2] else ""), value)

    return ",".join(f"{key}:{escaped(value)}" for key, value in values.items())


def as_arguments(values):
    return [word for key, value in values.items() for word in (f"--{key}", value)]
