"""Ends the process group that a library leaves open."""

import gc

from torch import distributed


def end_process_group():
    """A thread of gloo that drops a tensor while Python exits aborts the process.

    The threads are joined once nothing holds the group. A job's model still does, but there the
    wait for the pservers at exit lets them finish.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()
    gc.collect()  # A DistributedDataParallel holds the group too.
