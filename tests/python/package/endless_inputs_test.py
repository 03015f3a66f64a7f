import pytest
from samples import programs

import blockmap

SGD = programs("sgd_v1")


def test_a_device_is_no_program():
    with pytest.raises(blockmap.BadInput, match="it is a device"):
        blockmap.transpile("/dev/zero", SGD[1], pservers=1, trainers=1)


def test_a_configuration_that_is_nested_too_deep_is_bad_input():
    config = {}
    for _ in range(5000):
        config = {"tables": config}
    with pytest.raises(blockmap.BadInput):
        blockmap.transpile(*SGD, pservers=1, trainers=1, table_config=config)
