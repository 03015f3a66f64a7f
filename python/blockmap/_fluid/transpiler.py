"""Fluid's DistributeTranspiler, over `blockmap.transpile`."""

from __future__ import annotations

from typing import Any

from .._errors import BadInput
from .._plan import Plan, transpile
from .checkpoints import mark_pserver, mark_trainer
from .config import DistributeTranspilerConfig, transpile_options
from .graph import trainer_program
from .rewrite import rewrite_in_place


class DistributeTranspiler:
    """Takes the place of `paddle.fluid.DistributeTranspiler` in a script for Paddle 1.8."""

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = DistributeTranspilerConfig() if config is None else config
        self._plan: Plan | None = None

    @property
    def plan(self) -> Plan:
        """What `transpile` has made, with its block map."""
        if self._plan is None:
            raise BadInput("there are no programs yet: call transpile() first")
        return self._plan

    def transpile(
        self,
        trainer_id: int,
        program: Any = None,
        pservers: str = "127.0.0.1:6174",
        trainers: int = 1,
        sync_mode: bool = True,
        startup_program: Any = None,
        current_endpoint: str = "127.0.0.1:6174",
    ) -> None:
        """Plans the job, and rewrites both programs in place into those of trainer `trainer_id`.

        They default to the global ones. `current_endpoint` is not needed, even for checkpoints.
        After a refusal nothing has changed.
        """
        options = transpile_options(self.config, sync_mode)
        fluid = _import_fluid()
        if program is None:
            program = fluid.default_main_program()
        if startup_program is None:
            startup_program = fluid.default_startup_program()
        for name, given in (("program", program), ("startup_program", startup_program)):
            if not isinstance(given, fluid.Program):
                raise BadInput(f"{name} must be a fluid.Program, not {type(given).__name__}")
        plan = transpile(program, startup_program, pservers=pservers, trainers=trainers, **options)

        self._plan = plan
        self.trainer_id = trainer_id
        self.trainer_num = plan.block_map.trainers
        self.pserver_endpoints = list(plan.block_map.pservers)
        self.origin_program = program
        self.startup_program = startup_program
        # Some launchers give a pserver its own index as trainer_id, so only a trainer is refused.
        if self._is_a_trainer():
            rank = int(trainer_id)
            rewrite_in_place(program, trainer_program(plan, rank))
            rewrite_in_place(startup_program, plan.files[f"trainer_{rank}_startup.pb"])
            mark_trainer(program, startup_program, plan, rank)

    def get_trainer_program(self, wait_port: bool = True) -> Any:
        """The program that was transpiled. With `wait_port`, once all pservers listen."""
        block_map = self.plan.block_map
        if not self._is_a_trainer():
            raise BadInput(
                f"trainer_id is {self.trainer_id!r}; with trainers={block_map.trainers} it must "
                f"be a number from 0 to {block_map.trainers - 1}"
            )
        if wait_port and self.config.wait_port:
            _import_fluid().transpiler.details.wait_server_ready(block_map.pservers)
        return self.origin_program

    def get_pserver_programs(self, endpoint: str) -> tuple[Any, Any]:
        """The main and the startup program of the pserver at `endpoint`."""
        endpoints = self.plan.block_map.pservers
        if endpoint not in endpoints:
            raise BadInput(f"{endpoint!r} is not one of the pservers, {','.join(endpoints)}")
        stem = f"pserver_{endpoints.index(endpoint)}"
        parse = _import_fluid().Program.parse_from_string
        program = parse(self.plan.files[f"{stem}.pb"])
        startup = parse(self.plan.files[f"{stem}_startup.pb"])
        mark_pserver(program, startup, self.plan, endpoint)
        return program, startup

    def get_pserver_program(self, endpoint: str) -> Any:
        """The main program of the pserver at `endpoint`."""
        return self.get_pserver_programs(endpoint)[0]

    def get_startup_program(
        self, endpoint: str, pserver_program: Any = None, startup_program: Any = None
    ) -> Any:
        """The startup program of the pserver at `endpoint`. The others are not needed."""
        startup = self.get_pserver_programs(endpoint)[1]
        if startup_program is not None and startup_program is not self.startup_program:
            raise BadInput(
                "startup_program is not the one that was transpiled; give it to transpile()"
            )
        return startup

    def _is_a_trainer(self) -> bool:
        return self.trainer_id in range(self.trainer_num)


def _import_fluid() -> Any:
    try:
        import paddle
    except ImportError as error:
        raise BadInput(f"DistributeTranspiler needs Paddle 1.8: {error}") from error
    if not paddle.__version__.startswith("1.8."):
        raise BadInput(
            "DistributeTranspiler writes programs for the pserver runtime of Paddle 1.8, and this "
            f"is Paddle {paddle.__version__}; train with blockmap.paddle, or make a plan with "
            "blockmap.transpile"
        )
    import paddle.fluid

    return paddle.fluid
