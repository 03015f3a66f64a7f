"""DistributeTranspiler and its config, on Paddle 1.8.5 and Python 3.7."""

import inspect

import numpy as np
import pytest
from paddle import fluid
from paddle.fluid.transpiler import HashName, RoundRobin

from blockmap import BadInput, DistributeTranspiler, DistributeTranspilerConfig, TrainingLog

ENDPOINTS = ["127.0.0.1:6170", "127.0.0.1:6171", "127.0.0.1:6172"]
JOB = {"pservers": ",".join(ENDPOINTS), "trainers": 2}


@pytest.fixture(autouse=True)
def loss():
    """That of a model in the global programs."""
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
        hidden = fluid.layers.fc(fluid.data("x", [None, 100]), 300, param_attr="w", bias_attr="b")
        result = fluid.layers.mean(hidden)
        fluid.optimizer.Momentum(0.1, 0.9).minimize(result)
        yield result


def transpiled(config=None, trainer_id=0, kind=DistributeTranspiler, **arguments):
    transpiler = kind(config)
    transpiler.transpile(trainer_id, **{**JOB, **arguments})
    return transpiler


def copies():
    return {
        "program": fluid.default_main_program().clone(),
        "startup_program": fluid.default_startup_program().clone(),
    }


def op_types(program):
    return [op.type for op in program.global_block().ops]


def serialized():
    programs = fluid.default_main_program(), fluid.default_startup_program()
    return [program.desc.serialize_to_string() for program in programs]


@pytest.mark.parametrize(
    "name",
    [
        "__init__",
        "transpile",
        "get_trainer_program",
        "get_pserver_program",
        "get_pserver_programs",
        "get_startup_program",
    ],
)
def test_a_method_takes_fluids_arguments(name):
    def arguments(kind):
        parameters = inspect.signature(getattr(kind, name)).parameters.values()
        return [(each.name, each.default) for each in parameters]

    assert arguments(DistributeTranspiler) == arguments(fluid.DistributeTranspiler)


def test_the_config_has_fluids_options_and_defaults():
    fluids = fluid.DistributeTranspilerConfig()
    defaults = {name: getattr(fluids, name) for name in dir(fluids) if not name.startswith("_")}
    assert {name: getattr(DistributeTranspilerConfig(), name) for name in defaults} == defaults


def test_the_global_programs_are_rewritten_in_place(loss):
    main = fluid.default_main_program()
    parameters = main.all_parameters()
    assert transpiled().get_trainer_program(wait_port=False) is main
    assert "momentum" not in op_types(main)
    assert {"send", "send_barrier", "recv", "fetch_barrier"} <= set(op_types(main))
    assert "recv" in op_types(fluid.default_startup_program())
    assert main.global_block().var(loss.name) is loss
    assert [id(each) for each in main.all_parameters()] == [id(each) for each in parameters]
    assert op_types(main.clone()) == op_types(main)


def test_given_programs_are_rewritten_and_the_global_ones_are_not():
    before, given = serialized(), copies()
    assert transpiled(**given).get_trainer_program(wait_port=False) is given["program"]
    assert "send" in op_types(given["program"])
    assert serialized() == before


def test_round_robin_gives_each_pserver_the_blocks_that_fluid_does():
    def blocks(transpiler):
        programs = map(transpiler.get_pserver_program, ENDPOINTS)
        return [
            {v.name: v.shape for v in program.list_vars() if v.name in names}
            for program in programs
        ]

    names = {"b", "w.block0", "w.block1", "w.block2"}
    config = fluid.DistributeTranspilerConfig()
    config.split_method = RoundRobin
    ours = blocks(transpiled(config, **copies()))
    assert ours == blocks(transpiled(config, kind=fluid.DistributeTranspiler))
    assert {name for held in ours for name in held} == names


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 3), ({"slice_var_up": False}, 1), ({"min_block_size": 12000}, 2)],
)
def test_the_config_decides_the_cuts(options, count):
    plan = transpiled(DistributeTranspilerConfig(split_method=RoundRobin, **options)).plan
    assert len(plan.block_map.variables["w"].blocks) == count


@pytest.mark.parametrize(("in_config", "as_argument"), [(False, True), (True, False)])
def test_either_sync_mode_takes_the_barriers_away(in_config, as_argument):
    transpiled(DistributeTranspilerConfig(sync_mode=in_config), sync_mode=as_argument)
    types = op_types(fluid.default_main_program())
    assert "send" in types
    assert "send_barrier" not in types


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "nccl2"),
        ("split_method", HashName),
        ("enable_dc_asgd", True),
        ("geo_sgd_mode", True),
        ("half_async", True),
        ("runtime_split_send_recv", True),
        ("completely_not_async", True),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(name, value):
    before = serialized()
    with pytest.raises(BadInput, match=f"config.{name} .*is not supported"):
        transpiled(DistributeTranspilerConfig(**{name: value}))
    assert serialized() == before


def test_a_program_is_transpiled_only_once():
    transpiled()
    before = serialized()
    with pytest.raises(BadInput, match="already"):
        transpiled()
    assert serialized() == before


def test_calls_that_make_no_sense_are_refused():
    with pytest.raises(BadInput, match=r"call transpile\(\) first"):
        DistributeTranspiler().get_pserver_program(ENDPOINTS[0])
    with pytest.raises(BadInput, match=r"program must be a fluid\.Program, not CompiledProgram"):
        transpiled(program=fluid.CompiledProgram(fluid.default_main_program()))
    transpiler = transpiled(trainer_id=2)
    assert op_types(transpiler.get_pserver_program(ENDPOINTS[2])) == ["listen_and_serv"]
    with pytest.raises(BadInput, match=r"trainer_id is 2; .* from 0 to 1"):
        transpiler.get_trainer_program()
    with pytest.raises(BadInput, match="'localhost:6170' is not one of the pservers"):
        transpiler.get_pserver_programs("localhost:6170")
    with pytest.raises(BadInput, match="not the one that was transpiled"):
        transpiler.get_startup_program(ENDPOINTS[0], startup_program=fluid.Program())


def test_the_training_log_takes_what_the_executor_fetches(loss, capsys):
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    (fetched,) = executor.run(feed={"x": np.ones((4, 100), "float32")}, fetch_list=[loss])
    TrainingLog(1).step(fetched, 4)
    assert f"step: 1/1, loss: {fetched[0]:.6f}," in capsys.readouterr().err
