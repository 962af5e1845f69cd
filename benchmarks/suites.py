"""The benchmark suites: their cases, their peers, and the speed-ups that shoal must reach.

A peer is a library that shoal is compared with. SHOAL is shoal's own API, and SHIM is mpi4py source on `shoal.MPI`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from benchmarks.peers import Implementation
from benchmarks.programs import PROGRAMS
from benchmarks.results import SHIM, SHOAL
from shoal.bench.case import PER_RANK_ARRAY_CALLS, BenchmarkCase
from shoal.bench.job import FRONTENDS
from shoal.core.dtypes import NUMERIC_DTYPES, OPS, check_op

SIZES = (8, 72, 600, 4_800, 24_000, 120_000, 720_000, 3_000_000, 18_000_000, 100_000_000)
REDUCTIONS, COPIES = ("all_reduce", "reduce_scatter"), ("broadcast", "all_gather", "all_to_all")
FIVE_COLLECTIVES = REDUCTIONS + COPIES
OBJECT_CALLS = ("broadcast_object", "all_gather_object", "gather_object", "scatter_object", "send_object")
TRAINING_STEPS = tuple(f"{model} {sync}" for model in ("mnist", "mlp") for sync in ("by_hand", "ddp", "fsdp2"))
WINDOW_CALLS = tuple(
    f"window_{call}"
    for call in ("put", "get", "accumulate", "counter", "put_fence", "put_post", "put_created", "get_created")
)
PAGE_OFFSETS = (None, 0, 4, 16, 48, 80, 2_064, 4_080)  # None is wherever `np.empty` or `torch.empty` puts a buffer.
SIZELESS_CALLS = {"barrier", "split", "token", "window_counter", *TRAINING_STEPS, *PROGRAMS}

VARYING_CASES = tuple(
    replace(case, is_varying=True)
    for case in (
        *map(
            BenchmarkCase,
            ("halo", "any_source", "wait_any", "send_recv", "all_reduce", "gather", "barrier", *OBJECT_CALLS),
        ),
        BenchmarkCase("all_to_all", layout="uneven"),
        *(BenchmarkCase(call, layout="strided") for call in ("all_reduce", "broadcast", "send_recv")),
        BenchmarkCase("all_reduce", is_async=True),
    )
)


def _list_reduction_cases() -> list[BenchmarkCase]:
    cases = []
    for dtype in NUMERIC_DTYPES:
        for op in OPS:
            try:
                check_op(op, NUMERIC_DTYPES[dtype])
            except TypeError:
                continue
            cases.append(BenchmarkCase("all_reduce", dtype=dtype, op=op))
    return cases


WIDE_CASES = (
    *map(BenchmarkCase, (*FIVE_COLLECTIVES, "reduce", "gather", "scatter", "scan", "barrier")),
    *map(BenchmarkCase, ("send_recv", "isend_irecv", *OBJECT_CALLS)),
    *(BenchmarkCase(call, layout="uneven") for call in sorted(PER_RANK_ARRAY_CALLS)),
    *(BenchmarkCase(call, layout="strided") for call in FIVE_COLLECTIVES),
    *(BenchmarkCase(call, is_async=True) for call in FIVE_COLLECTIVES),
    BenchmarkCase("all_reduce", layout="sparse"),
    *_list_reduction_cases(),
)


@dataclass(frozen=True)
class Target:
    """The geometric mean and the minimum of the speed-ups that `subject` must reach in `calls`. 0 sets no limit."""

    name: str
    calls: Sequence[str | BenchmarkCase]  # Without sizes. A name means contiguous float32.
    mean: float = 0
    worst: float = 0
    subject: str = SHOAL

    @cached_property
    def cases(self) -> list[BenchmarkCase]:
        return [BenchmarkCase(call) if isinstance(call, str) else call for call in self.calls]

    def covers_case(self, case: BenchmarkCase) -> bool:
        return replace(case, nbytes=0) in self.cases


@dataclass(frozen=True)
class Suite:
    title: str
    frontends: tuple[str, ...]
    targets: list[Target]
    sizes: Sequence[int] = SIZES
    rank_counts: Sequence[int] = (2,)
    core_count: int | None = None
    budget_seconds: float = 0.012  # For each sample.
    round_count: int = 3
    quick_sizes: Sequence[int] = (72, 24_000, 3_000_000)
    peer: str | None = None  # Replaces the frontend's default peers.
    compares_offsets: bool = False  # Compare each case with itself at other page offsets, and with no peer.
    compares_baselines: bool = False  # Also compare each case with contiguous float32, and list only slow cases.

    def make_quick_variant(self) -> "Suite":
        """Return this suite with fewer sizes and rounds, and only its first frontend and rank count."""
        sizes = self.quick_sizes if self.sizes else ()
        round_count = (self.round_count + 1) // 2
        return replace(
            self, frontends=self.frontends[:1], rank_counts=self.rank_counts[:1], sizes=sizes, round_count=round_count
        )

    def select_cases(
        self, frontend: str, sizes: Sequence[int], word_filters: Sequence[Sequence[str]], rank_count: int = 2
    ) -> list[BenchmarkCase]:
        """Return the cases whose name has all the words of any entry of `word_filters`, or all if that is empty."""
        calls = [case for target in self.targets for case in target.cases]
        if (frontend, rank_count) != ("numpy", 2) and not word_filters:
            # Every frontend uses the same reduction kernels, so one case for each dtype and each op is enough.
            calls = [case for case in calls if case.op == "sum" or case.dtype in ("float32", "int32")]
        cases = [
            replace(case, nbytes=size) for case in calls for size in ([0] if case.call in SIZELESS_CALLS else sizes)
        ]
        selected = [
            case for case in cases if any(set(words) <= set(case.name.split()) for words in word_filters or [[]])
        ]
        if self.compares_baselines:
            selected = [related for case in selected for related in (case.baseline, case)]
        return list(dict.fromkeys(selected))

    def select_implementations(self, frontend: str, mpis: Sequence[str], includes_shim: bool) -> list[Implementation]:
        if frontend == "windows":
            return [Implementation(name, "benchmarks.windows:WindowFrontend") for name in (SHIM, *mpis)]
        if frontend == "models":
            return [
                Implementation(SHOAL, "benchmarks.models:ModelFrontend"),
                Implementation("gloo", "benchmarks.models:GlooModelFrontend"),
            ]
        if frontend == "files":
            return [Implementation(name, "benchmarks.files:FileFrontend") for name in (SHIM, *mpis)]
        subject = Implementation(
            SHOAL, "benchmarks.programs:ProgramFrontend" if frontend == "programs" else FRONTENDS[frontend]
        )
        if self.compares_offsets:
            return [subject]
        if self.peer == "deepspeed":
            return [subject, Implementation("deepspeed", "benchmarks.deepspeed_frontend:DeepSpeedFrontend")]
        if frontend == "torch":
            return [subject, Implementation("gloo", FRONTENDS["gloo"])]
        if includes_shim and any(target.subject == SHIM for target in self.targets):
            return [subject, Implementation(SHIM), *map(Implementation, mpis)]
        return [subject, *map(Implementation, mpis)]


SUITES = {
    "numpy": Suite(
        "The five collectives against the best MPI",
        ("numpy",),
        [
            Target("all five", FIVE_COLLECTIVES, mean=2.7, worst=1.1),
            Target("reductions", REDUCTIONS, mean=2, worst=1),
            Target("copies", COPIES, mean=1.4, worst=0.8),
            Target("all five", FIVE_COLLECTIVES, mean=1.6, worst=0.7, subject=SHIM),
        ],
        sizes=(*SIZES[:-2], 20_000_000),
    ),
    "calls": Suite(
        "Calls whose lengths and tags change, against the best MPI",
        ("numpy",),
        [
            Target("all calls", VARYING_CASES, mean=2, worst=0.9),
            Target("all calls", VARYING_CASES, mean=1.6, worst=0.8, subject=SHIM),
            Target("concurrent.futures.wait", [BenchmarkCase("futures_wait", is_varying=True)]),
        ],
        sizes=(24, 600, 12_000, 87_000, 1_400_000),
        quick_sizes=(24, 12_000, 1_400_000),
        budget_seconds=0.008,
    ),
    "programs": Suite(
        "Complete programs against the same in mpi4py",
        ("programs",),
        [
            Target("all three", [*PROGRAMS], mean=1.2, worst=1),
            Target("all three", [*PROGRAMS], mean=1.2, worst=0.9, subject=SHIM),
        ],
        sizes=(),
        budget_seconds=0.03,
        round_count=7,
    ),
    "windows": Suite(
        "One-sided calls and a contended counter, against the best MPI",
        ("windows",),
        [Target("all calls", WINDOW_CALLS, mean=1.5, worst=0.7, subject=SHIM)],
        sizes=(8, 600, 4_800, 24_000, 120_000, 720_000, 3_000_000, 20_000_000),
    ),
    "files": Suite(
        "Collective writes and reads of a subarray, against the best MPI",
        ("files",),
        [Target("both", ("file_write", "file_read"), mean=1.2, worst=0.7, subject=SHIM)],
        sizes=(8, 600, 4_800, 24_000, 120_000, 720_000, 3_000_000, 20_000_000),
    ),
    "large": Suite(
        "Large collectives against the best MPI",
        ("numpy",),
        [Target("all five", FIVE_COLLECTIVES, worst=0.9)],
        sizes=(45_000_000, 100_000_000),
        quick_sizes=(100_000_000,),
        round_count=2,
    ),
    "offsets": Suite(
        "Calls on buffers at each page offset",
        ("numpy", "torch"),
        [
            Target(
                "all six",
                [
                    BenchmarkCase(call, page_offset=offset)
                    for call in (*FIVE_COLLECTIVES, "send_recv")
                    for offset in PAGE_OFFSETS
                ],
            )
        ],
        sizes=(40_000, 1_400_000),
        quick_sizes=(40_000, 1_400_000),
        round_count=9,
        compares_offsets=True,
    ),
    "split": Suite(
        "Creating a group, against the best MPI",
        ("numpy",),
        [Target("split", ["split"], mean=0.2)],
        sizes=(),
        round_count=7,
    ),
    "shared": Suite(
        "Shared arrays against the best MPI",
        ("shared",),
        [Target("all five", FIVE_COLLECTIVES, mean=2, worst=0.8)],
        round_count=2,
    ),
    "crowded": Suite(
        "More ranks than cores, against Open MPI",
        ("numpy",),
        [Target("all five", FIVE_COLLECTIVES, mean=1.5, worst=0.8)],
        rank_counts=(6,),
        core_count=2,
        round_count=2,
    ),
    "oversubscribed": Suite(
        "32 ranks on 2 cores, against Open MPI",
        ("numpy",),
        [
            Target("all but broadcast", (*REDUCTIONS, "all_gather", "all_to_all"), mean=4, worst=0.9),
            Target("broadcast", ["broadcast"]),  # No target: unlike MPI's, shoal's root waits for every rank's call.
        ],
        sizes=(128, 3_000, 40_000, 1_400_000),
        quick_sizes=(128, 1_400_000),
        rank_counts=(32,),
        core_count=2,
        round_count=2,
    ),
    "deepspeed": Suite(
        "All-reduce through torch.distributed against DeepSpeed's operator",
        ("torch",),
        [
            Target(
                "all_reduce",
                [BenchmarkCase("all_reduce"), BenchmarkCase("all_reduce", dtype="bfloat16")],
                mean=2,
                worst=0.9,
            )
        ],
        sizes=(64, 600, 4_800, 24_000, 120_000, 720_000, 3_000_000, 20_000_000),
        quick_sizes=(64, 24_000, 720_000, 20_000_000),
        round_count=5,
        peer="deepspeed",
    ),
    # Some of Gloo's calls stall for a scheduler tick, so a stable median needs longer samples.
    "torch": Suite(
        "torch.distributed against Gloo",
        ("torch",),
        [Target("all five", FIVE_COLLECTIVES, mean=25, worst=2)],
        budget_seconds=0.04,
        round_count=2,
    ),
    "training": Suite(
        "Training steps against Gloo",
        ("models",),
        [Target("steps", TRAINING_STEPS, mean=2, worst=1.2)],
        sizes=(),
        budget_seconds=0.2,
    ),
    "decoding": Suite(
        "Tensor-parallel decoding against Gloo",
        ("models",),
        [Target("a token", ("token",), mean=1.5)],
        sizes=(),
        budget_seconds=0.5,
        round_count=2,
    ),
    "wide": Suite(
        "Every other call, dtype and op",
        ("numpy", "torch"),
        [Target("all calls", WIDE_CASES, worst=0.8)],
        sizes=(600, 1_200_000),
        quick_sizes=(600, 1_200_000),
        rank_counts=(2, 3, 4),
        budget_seconds=0.004,
        round_count=2,
        compares_baselines=True,
    ),
}
