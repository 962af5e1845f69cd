"""`shoal bench`: time a collective on this host."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import click
from click import BadParameter, option

from shoal.bench.case import BenchmarkCase, CollectiveName
from shoal.core.dtypes import NUMERIC_DTYPES, OPS, check_op

LOAD_SAMPLING_SECONDS = 0.6  # the total time spent sampling the CPU load of other programs, between the cases


@click.command("bench")
@click.argument("collective", type=click.Choice(get_args(CollectiveName)), default="all_reduce")
@option("--ranks", "-n", "rank_count", type=click.IntRange(min=1), default=2, help="The number of ranks.")
@option("--min-bytes", "-b", metavar="SIZE", default="8", help="The smallest message size.")
@option("--max-bytes", "-e", metavar="SIZE", default="32M", help="The upper limit of the message size.")
@option("--factor", "-f", type=click.IntRange(min=2), default=4, help="The ratio between consecutive sizes.")
@option("--dtype", "-d", default="float32", help="A NumPy dtype name, or bfloat16.")
@option("--op", "-o", default="sum", help=f"The reduction op: one of {', '.join(OPS)}.")
@option(
    "--through",
    type=click.Choice(["numpy", "shared", "torch"]),
    show_default="numpy; torch with --against",
    help="The API to time: NumPy arrays, NumPy arrays in shared memory, or torch.distributed.",
)
@option("--against", type=click.Choice(["gloo"]), help="Also time this backend at each size.")
@option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Plot the results to a PNG, SVG or PDF file.",
)
def run_benchmark(
    collective: CollectiveName,
    rank_count: int,
    min_bytes: str,
    max_bytes: str,
    factor: int,
    dtype: str,
    op: str,
    through: str | None,
    against: str | None,
    as_json: bool,
    plot_path: Path | None,
) -> None:
    """Time a collective over a range of sizes, and check its results.

    The columns and the bus bandwidth are those of nccl-tests. 4K and 4KiB are 4096 bytes; 4KB is 4000.
    """
    from rich.console import Console
    from rich.progress import track

    from shoal.bench import sweep
    from shoal.bench.job import BenchmarkJobError
    from shoal.bench.load import LoadMeter

    frontends = [through or "torch", against] if against else [through or "numpy"]
    _check_arguments(dtype, op, frontends, plot_path)
    sizes = _list_sizes(min_bytes, max_bytes, factor, rank_count)
    all_cases = [BenchmarkCase(collective, size, dtype, op) for size in sizes]
    # Sizes below one element per rank round up to the same element counts, and share one case.
    cases = list({tuple(case.compute_counts(rank_count)): case for case in all_cases}.values())

    progress_console = Console(stderr=True)
    load_meter = LoadMeter()
    rows = []
    try:
        for row in track(
            sweep.run_sweep(cases, rank_count, frontends),
            description=collective,
            total=len(cases),
            auto_refresh=False,
            console=progress_console,
            transient=True,
            disable=not progress_console.is_terminal,
        ):
            rows.append(row)
            load_meter.sample_load(LOAD_SAMPLING_SECONDS / len(cases))
    except BenchmarkJobError as error:
        click.echo(f"shoal bench failed:\n{error}", err=True)
        sys.exit(1)

    title = f"{collective} of {dtype}, {rank_count} rank{'s' * (rank_count > 1)}, through {frontends[0]}"
    if as_json:
        report = {"collective": collective, "ranks": rank_count, "through": frontends[0], "rows": rows}
        click.echo(json.dumps(report, indent=2))
    else:
        Console(width=160).print(sweep.create_table(title, rows))  # A fixed width prevents truncated numbers.
    if plot_path:
        sweep.plot_rows(plot_path, title, rows)
    if warning := load_meter.get_warning(rank_count):
        click.echo(f"shoal bench: {warning}", err=True)
    if mismatch_count := sum(row["wrong"] + row.get("gloo_wrong", 0) for row in rows):
        click.echo(f"shoal bench: {mismatch_count} elements differ from the expected result", err=True)
        sys.exit(1)


def _check_arguments(dtype: str, op: str, frontends: list[str], plot_path: Path | None) -> None:
    if dtype not in NUMERIC_DTYPES:
        raise BadParameter(f"{dtype!r} is not one of {', '.join(NUMERIC_DTYPES)}.", param_hint="--dtype")
    try:
        check_op(op, NUMERIC_DTYPES[dtype])
    except (TypeError, ValueError) as error:
        raise BadParameter(str(error), param_hint="--op") from None
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter(f"{plot_path} must end in .png, .svg or .pdf.", param_hint="--plot")
    if plot_path and not plot_path.parent.is_dir():
        raise BadParameter(f"the directory {plot_path.parent} does not exist.", param_hint="--plot")
    for option_text, is_used, module in [
        ("--plot", plot_path is not None, "matplotlib"),
        ("--against gloo", "gloo" in frontends, "torch"),
        ("--through torch", "torch" in frontends, "torch"),
        (f"--dtype {dtype}", dtype.startswith(("bfloat", "float8", "complex32")), "ml_dtypes"),
    ]:
        if is_used and not find_spec(module):
            raise BadParameter(f"{option_text} needs {module}: pip install {module}")


def _list_sizes(min_bytes: str, max_bytes: str, factor: int, rank_count: int) -> list[int]:
    from shoal.bench.sizes import parse_size

    try:
        first_size, last_size = parse_size(min_bytes), parse_size(max_bytes)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if first_size > last_size:
        raise BadParameter(f"--min-bytes {min_bytes} is more than --max-bytes {max_bytes}.")
    if 2 * rank_count * last_size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise BadParameter(
            f"{rank_count} ranks with two buffers of {max_bytes} do not fit in memory.", param_hint="--max-bytes"
        )
    return [size for power in range(last_size.bit_length()) if (size := first_size * factor**power) <= last_size]
