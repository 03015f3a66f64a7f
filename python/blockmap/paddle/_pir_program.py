"""A trainer's program that is PIR."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import paddle
import paddle.pir_utils

from .._errors import BadInput
from .._temporary_folder import temporary_folder
from . import _pir_json as pir
from ._loans import run_without_loans
from ._pir_json import Json
from ._scope import Scope
from ._trainer_program import Feed, Op, Run, TrainerProgram, Variable, own_op

_CONSTANTS = ("1.full", "1.full_int_array")


def _new_ir() -> Any:
    return (
        contextlib.nullcontext() if paddle.framework.in_pir_mode() else paddle.pir_utils.IrGuard()
    )


def _is_only_a_means(op: Json) -> bool:
    """A source, or an op that makes a list. Each run that needs it has it, since no scope can
    carry a list from one run to the next."""
    results = pir.results(op)
    makes_no_tensor = bool(results) and not any(map(pir.is_tensor, results))
    return pir.is_source(op) or (makes_no_tensor and "regions" not in op)


class PirProgram(TrainerProgram):
    def __init__(self, data: bytes) -> None:
        if not hasattr(paddle.base.core, "deserialize_pir_program"):
            raise BadInput(f"the program is PIR, which needs Paddle 3, not {paddle.__version__}")
        self.document = json.loads(data)
        additions, ops = self.document["blockmap"], pir.ops_of(self.document)
        self._names: dict[int, str] = dict(additions["names"])
        self.producers = {each["%"]: (op, each) for op in ops for each in pir.results(op)}
        variables: dict[str, Variable] = {}
        self.variables = variables
        for op, result in self.producers.values():
            if pir.is_tensor(result):
                dtype, shape = pir.dtype_of(result["TT"]), pir.shape_of(result["TT"])
                is_feed = pir.is_source(op) and not pir.is_persistable(op)
                variables.setdefault(self.name(result["%"]), Variable(dtype, shape, False, is_feed))
        for each in additions["vars"]:
            dtype, shape = pir.dtype_of(each["type"]), pir.shape_of(each["type"])
            is_feed = each["name"] in variables and variables[each["name"]].is_feed
            variables[each["name"]] = Variable(dtype, shape, each["persistable"], is_feed)
        placed = [
            (
                (each["before"], 0),
                own_op(each["type"], each["inputs"], each["outputs"], each["attrs"]),
            )
            for each in additions["ops"]
        ]
        placed += [
            ((n, 1), self._op_of(op)) for n, op in enumerate(ops) if not _is_only_a_means(op)
        ]
        self.ops = [op for _, op in sorted(placed, key=lambda each: each[0])]

    def name(self, value: int) -> str:
        return self._names.get(value, f"%{value}")

    def name_of(self, given: str) -> str:
        return self.name(int(given[1:])) if given[:1] == "%" and given[1:].isdigit() else given

    def _reads(self, op: Json) -> Iterator[str]:
        for value in filter(self.producers.__contains__, pir.operands(op)):
            producer = self.producers[value][0]
            if _is_only_a_means(producer) and not pir.is_source(producer):
                yield from self._reads(producer)
            else:
                yield self.name(value)

    def _op_of(self, op: Json) -> Op:
        writes = {self.name(each["%"]) for each in pir.results(op)}
        return Op(op["#"], set(self._reads(op)), writes, op)

    def prepare(
        self, ops: Sequence[Op], lasting: Collection[str], scope: Scope, *, is_test: bool
    ) -> Run:
        part = _Part(self, [op.native for op in ops], lasting)
        for name in part.kept:
            scope.storage(name)
        document = pir.with_ops(self.document, _in_test_mode(part.ops) if is_test else part.ops)
        with _new_ir(), temporary_folder() as folder:
            (folder / "part.json").write_text(json.dumps(document))
            program = paddle.static.Program()
            paddle.base.core.deserialize_pir_program(str(folder / "part.json"), program)
            executor = paddle.static.Executor(scope.place)
        loaded = program.global_block().ops
        if unknown := [op["#"] for op, its in zip(part.ops, loaded, strict=True) if not its.name()]:
            raise BadInput(f"Paddle {paddle.__version__} lacks the op {unknown[0][2:]!r}")
        values = {
            self.name(result["%"]): its.result(index)
            for op, its in zip(part.ops, loaded, strict=True)
            for index, result in enumerate([op["O"]] if op["#"] == "p" else op["O"])
        }

        def run(feed: Feed, names: Sequence[str]) -> Any:
            with _new_ir():
                fetched = [values[name] for name in names]
                return run_without_loans(
                    executor, program, feed, fetched, scope=scope.inner, return_numpy=False
                )

        return run


def _in_test_mode(ops: list[Json]) -> list[Json]:
    ops = copy.deepcopy(ops)
    for op in (inner for outer in ops if outer["#"] != "p" for inner in pir.within(outer)):
        for attribute in op["A"]:
            if attribute["N"] == "is_test":
                attribute["AT"]["D"] = True
    return ops


class _Part:
    """Some of a program's ops, with those that bring their operands in and leave results behind."""

    def __init__(self, whole: PirProgram, ops: Sequence[Json], lasting: Collection[str]) -> None:
        self._whole = whole
        self._made: set[int] = set()
        self.ops: list[Json] = []
        for op in ops:
            self._add(op)
        last = {whole.name(each["%"]): each for op in ops for each in pir.results(op)}
        self.kept = {
            name: result
            for name, result in last.items()
            if name in lasting
            and pir.is_tensor(result)
            and not whole.variables[name].is_persistable
        }
        all_ops = (inner for op in pir.ops_of(whole.document) for inner in pir.within(op))
        new_ids = itertools.count(1 + max(r["%"] for op in all_ops for r in pir.results(op)))
        # A shadow_output would replace the scope's variable, to which other runs keep a pointer.
        for name, result in self.kept.items():
            room, copied = ({**result, "%": next(new_ids)} for _ in range(2))
            self.ops.append(pir.data(name, room, is_from_scope=True))
            self.ops.append(pir.copy_into(result["%"], room["%"], copied))

    def _add(self, op: Json) -> None:
        for value in filter(self._whole.producers.__contains__, pir.operands(op)):
            if value not in self._made:
                self._bring_in(value)
        self.ops.append(op)
        self._made.update(each["%"] for each in pir.results(op))

    def _bring_in(self, value: int) -> None:
        producer, result = self._whole.producers[value]
        if _is_only_a_means(producer) or producer["#"] in _CONSTANTS:
            self._add(producer)
        elif pir.is_tensor(result):
            self._add(pir.data(self._whole.name(value), result, is_from_scope=True))
        else:
            raise BadInput(
                f"a table's ids come from the op {producer['#'][2:]!r}, whose other results cannot "
                "wait for its rows; compute the ids outside the program, and feed them"
            )
