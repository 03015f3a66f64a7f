"""blockmap.transpile and its kin, given Paddle's own objects."""

import paddle
import pytest
from samples import programs

import blockmap

LAYOUT = {"pservers": 2, "trainers": 2}


@pytest.fixture
def static_mode():
    paddle.enable_static()
    yield
    paddle.disable_static()


def test_programs_give_the_plan_of_their_bytes_and_are_not_changed(static_mode):
    paths = programs("sgd_v2")
    given = [paddle.base.framework.Program.parse_from_string(p.read_bytes()) for p in paths]
    before = [program.desc.serialize_to_string() for program in given]
    plan = blockmap.transpile(*given, **LAYOUT)
    assert plan.block_map.variables["w"].shape == (64, 320)
    assert plan == blockmap.transpile(*before, **LAYOUT)
    assert plan == blockmap.transpile(*(program.desc for program in given), **LAYOUT)
    assert [program.desc.serialize_to_string() for program in given] == before


def test_fluids_transpiler_is_refused_with_the_remedy():
    with pytest.raises(blockmap.BadInput, match=rf"is Paddle {paddle.__version__}; train with"):
        blockmap.DistributeTranspiler().transpile(0)


def test_the_training_log_takes_a_tensor(capsys):
    blockmap.TrainingLog(1).step(paddle.to_tensor(0.25, stop_gradient=False), 4)
    assert "step: 1/1, loss: 0.250000," in capsys.readouterr().err
