"""DeepSpeed's shared-memory all-reduce, called as an operator, without DeepSpeed's Python wrappers."""

import os
from pathlib import Path
from typing import Any, ClassVar

import torch
from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

from shoal.bench.case import BenchmarkCase
from shoal.bench.torch_frontend import GlooFrontend

# The minimum `vector_kernel_level` for each dtype: 1 is AVX2, and 2 is AVX-512.
VECTOR_LEVELS = {"float32": 1, "bfloat16": 2, "float16": 2}


class DeepSpeedFrontend(GlooFrontend):
    STATEMENTS: ClassVar = {"all_reduce": "inference_all_reduce_(x)"}

    def __init__(self) -> None:
        super().__init__()
        extension = ShareMemCommBuilder().load()  # Compiled on first use.
        os.environ["LOCAL_SIZE"] = str(self.size)  # Tells DeepSpeed that the ranks share a host.
        extension.initialize(self.size, self.rank)
        super().barrier()
        # Every rank has mapped this file now, and DeepSpeed would never delete the file (66 MB).
        job_id = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
        Path(f"/dev/shm/deepspeed_allreduce_buffer_{job_id}_{self.rank}").unlink()
        self._vector_level = extension.vector_kernel_level()
        self._all_reduce = torch.ops.deepspeed.inference_all_reduce_.default
        self._zeros = torch.zeros(16)

    def barrier(self) -> None:
        """Synchronize through DeepSpeed. Ranks leave Gloo's barrier unevenly, which would slow the first call."""
        self._all_reduce(self._zeros)

    def reduce_max(self, seconds: float) -> float:
        times = torch.zeros(self.size)
        times[self.rank] = seconds
        return self._all_reduce(times).max().item()

    def supports_case(self, case: BenchmarkCase) -> bool:
        has_kernel = case.dtype in VECTOR_LEVELS and VECTOR_LEVELS[case.dtype] <= self._vector_level
        return super().supports_case(case) and case.op == "sum" and has_kernel

    def get_constants(self, case: BenchmarkCase) -> dict[str, Any]:
        return {"inference_all_reduce_": self._all_reduce}
