"""Find the steady temperature of a plate with one hot edge, by Jacobi iteration. It needs only NumPy.

    shoal run -n 2 -m shoal.examples.heat

With `shoal run --respawn 5`, any rank may be killed during the run without changing the result.

Each rank owns a strip of rows, between two halo rows that hold copies of its neighbours' boundary rows.
"""

import argparse
import sys

import numpy as np

import shoal

EDGE_TEMPERATURE = 100.0
TOLERANCE = 1e-4


def create_plate(side: int) -> np.ndarray:
    """Return a grid of `side` by `side` unknowns inside a fixed boundary, whose top edge is hot."""
    plate = np.zeros((side + 2, side + 2))
    plate[0] = EDGE_TEMPERATURE
    return plate


def relax_grid(grid: np.ndarray) -> float:
    """Set each inner point to the mean of its neighbours, and return the largest change."""
    new_interior = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4
    max_change = np.abs(new_interior - grid[1:-1, 1:-1]).max()
    grid[1:-1, 1:-1] = new_interior
    return max_change


def exchange_halos(world: shoal.Group, strip: np.ndarray) -> None:
    neighbours = [(world.rank - 1, strip[1], strip[0]), (world.rank + 1, strip[-2], strip[-1])]
    requests = [
        request
        for neighbour, edge, halo in neighbours
        if 0 <= neighbour < world.size
        for request in (world.isend(edge, neighbour), world.irecv(halo, neighbour))
    ]
    for request in requests:
        request.result()


def solve_distributed(world: shoal.Group, side: int) -> np.ndarray | None:
    """Return the rows of unknowns on rank 0, and None on the other ranks."""
    row_offsets = [side * rank // world.size for rank in range(world.size + 1)]
    strip = create_plate(side)[row_offsets[world.rank] : row_offsets[world.rank + 1] + 2].copy()
    for _ in shoal.steps(sys.maxsize, strip):  # Like `range`, but restores `strip` after a rank is killed.
        if world.all_reduce(np.array([relax_grid(strip)]), "max")[0] <= TOLERANCE:
            break
        exchange_halos(world, strip)
    return world.gather(strip[1:-1], counts=np.diff(row_offsets).tolist())


def solve_serially(side: int) -> np.ndarray:
    plate = create_plate(side)
    while relax_grid(plate) > TOLERANCE:
        pass
    return plate[1:-1]


@shoal.resilient
def main() -> None:
    parser = argparse.ArgumentParser(description="Find a plate's steady temperature by distributed Jacobi iteration.")
    parser.add_argument("--side", type=int, default=65, help="the number of grid points along each side (default: 65)")
    side = parser.parse_args().side
    with shoal.init() as world:
        if side < world.size:
            parser.error(f"--side must be at least {world.size}, so that each rank has a row, but is {side}")
        plate = solve_distributed(world, side)
    if plate is not None:
        if not np.array_equal(plate, solve_serially(side)):
            sys.exit("error: the result differs from a single process's")
        print(f"temperature at the centre: {plate[side // 2, side // 2 + 1]:.2f}")
        print(f"ranks: {world.size}, with the same answer as a single process")


if __name__ == "__main__":
    main()
