"""Timing and checking a benchmark case. Each subclass, or frontend, has one library's source text for each call."""

from abc import ABC, abstractmethod
from itertools import cycle
from timeit import Timer
from typing import Any, ClassVar

import numpy as np

from shoal.bench.case import ONE_WAY_CALLS, ROOTED_CALLS, BenchmarkCase
from shoal.bench.operands import BenchmarkOperands, CallBuffers
from shoal.bench.timing import Timing, time_statement

TAGS = range(1, 500_000)  # Intel MPI's limit is slightly higher. Tag 0 is reserved for unmatched receives.
ARRAY_OBJECT_THRESHOLD_BYTES = 4096  # An object with less data holds it as `bytes` instead of an array.


class BenchmarkFrontend(ABC):
    # The timed source text, by call or by (call, layout). It may use the variables that `get_constants` and
    # `convert_buffers` return, `rank`, `tag`, the neighbor ranks `left` and `right`, and the element counts `counts`
    # and `out_counts`. Calls on Python objects read `item` or `items`, and assign a list to `received`. `{root}` is
    # replaced with the root's rank, and `{next}` with the rank after it.
    STATEMENTS: ClassVar[dict[str | tuple[str, str], str]]
    # By call: the source text that runs once before the timing, and the text that runs once after.
    SETUP_AND_TEARDOWN: ClassVar[dict[str, tuple[str, str]]] = {}
    rank: int
    size: int
    supports_strides = True  # If False, the timed source also packs and unpacks strided arrays.

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def reduce_max(self, seconds: float) -> float:
        """Return the maximum of `seconds` over the ranks."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def get_constants(self, case: BenchmarkCase) -> dict[str, Any]:
        """Return the variables of the statements that are the same in every call of `case`."""

    @abstractmethod
    def convert_buffers(self, case: BenchmarkCase, buffers: CallBuffers) -> dict[str, Any]:
        """Return `buffers` as variables of the statements, in the library's own types."""

    @abstractmethod
    def format_async_statement(self, function: str, arguments: str) -> str:
        """Return a statement that starts `function(arguments)` asynchronously and waits for it."""

    def supports_case(self, case: BenchmarkCase) -> bool:
        return (case.call, case.layout) in self.STATEMENTS or (
            case.call in self.STATEMENTS and case.layout in ("contiguous", "strided")
        )

    def allocate_array(self, count: int, dtype: np.dtype) -> np.ndarray:
        return np.empty(count, dtype)

    def get_result(self, case: BenchmarkCase, namespace: dict[str, Any], out: np.ndarray) -> np.ndarray:
        """Return the output to check: `out`, into which the data of any received objects is copied."""
        if case.call.endswith("_object"):
            received = np.frombuffer(b"".join(item["data"] for item in namespace.get("received") or []), out.dtype)
            out[: len(received)] = received
        return out

    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing | None:
        """Time `case`, then check one more call. Return None if the library does not support `case`."""
        if not self.supports_case(case):
            return None
        operands = BenchmarkOperands(case, self.rank, self.size, self.allocate_array)
        packed = operands.x.copy() if case.layout == "strided" and not self.supports_strides else None
        statement = self._get_statement(case)
        if packed is not None:
            statement = _add_packing(statement, case, is_in_place=operands.out is operands.x)
        # The root rotates. Otherwise small calls would measure only how fast a fixed root fills a queue.
        roots = range(self.size if case.call in ROOTED_CALLS and not case.is_large else 1)
        statements = [statement.format(root=root, next=(root + 1) % self.size) for root in roots]

        namespace = {"rank": self.rank, "left": (self.rank - 1) % self.size, "right": (self.rank + 1) % self.size}
        namespace |= {"tag": TAGS[0]} | self.get_constants(case)
        namespace |= self._create_variables(case, CallBuffers(operands.x, operands.out, operands.counts), packed)
        preamble = ""
        if case.is_varying:
            variants = [self._create_variables(case, views, packed) for views in operands.create_shortened_buffers()]
            preamble, iterators = _create_preamble(statements[0], variants)
            namespace |= iterators

        setup, teardown = self.SETUP_AND_TEARDOWN.get(case.call, ("", ""))
        exec(setup, namespace)
        if not case.is_large:
            operands.fill_with_identity()
        timer = Timer("\n".join(preamble + statement for statement in statements), globals=namespace)
        seconds = time_statement(self, timer, budget_seconds, operands.rewrite_input if case.is_large else None)
        operands.reset_buffers()
        exec(statements[0], namespace)
        exec(teardown, namespace)
        result = self.get_result(case, namespace, operands.out)
        return Timing(seconds / len(statements), operands.count_wrong_elements(result))

    def _get_statement(self, case: BenchmarkCase) -> str:
        statement = self.STATEMENTS.get((case.call, case.layout)) or self.STATEMENTS[case.call]
        if case.is_async:
            return self.format_async_statement(*statement.removesuffix(")").split("(", 1))
        return statement

    def _create_variables(self, case: BenchmarkCase, buffers: CallBuffers, packed: np.ndarray | None) -> dict[str, Any]:
        """Return the variables that depend on `buffers`. `packed` is the contiguous copy of a strided input, if any."""
        x, out, counts = buffers
        namespace: dict[str, Any] = {"counts": counts}
        if case.call == "all_to_all":
            namespace["out_counts"] = [counts[self.rank]] * self.size
        elif case.call == "scatter_object":
            namespace["items"] = [_create_object(block) for block in x.reshape(self.size, -1)]
        elif case.call.endswith("_object"):
            namespace["item"] = _create_object(x)
        if packed is not None:
            packed = packed[: len(x)]
            namespace |= {"strided": x, "packed": packed}
            buffers = CallBuffers(packed, packed if out is x else out, counts)
        return namespace | self.convert_buffers(case, buffers)


def _create_object(array: np.ndarray) -> dict[str, Any]:
    return {"length": len(array), "data": array if array.nbytes >= ARRAY_OBJECT_THRESHOLD_BYTES else array.tobytes()}


def _add_packing(statement: str, case: BenchmarkCase, is_in_place: bool) -> str:
    """Wrap `statement` in copies to and from a contiguous buffer, on the ranks that send and receive."""
    pack, unpack = "packed[:] = strided", "strided[:] = packed"
    if case.call == "broadcast":
        pack, unpack = f"if rank == {{root}}: {pack}", f"if rank != {{root}}: {unpack}"
    elif case.call in ONE_WAY_CALLS:
        pack, unpack = f"if rank == {{root}}: {pack}", f"if rank == {{next}}: {unpack}"
    return "\n".join([pack, statement, unpack if is_in_place else ""])


def _create_preamble(statement: str, variants: list[dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """Return the lines that assign the next arguments and tag of `statement`, and the iterators that they read.

    `variants` has the variables for each buffer length. Its views already exist, so that slicing is not timed.
    """
    used_names = compile(statement, "<statement>", "exec").co_names
    varying_names = [name for name in variants[0] if name in used_names]
    lines = f"{', '.join(varying_names)}, = next(variants)\n" if varying_names else ""
    if "tag" in used_names:
        lines += "tag = next(tags)\n"
    return lines, {
        "variants": cycle([tuple(variant[name] for name in varying_names) for variant in variants]),
        "tags": cycle(TAGS),
    }
