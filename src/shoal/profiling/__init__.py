"""Finding the rank that slows a job down, and the function in which it spends its extra time.

A `JobProfiler` builds a `RankProfile` on each rank, from its completed requests and from samples of its stack. At the
end, one rank aligns the ranks' clocks (`timeline`), finds the cause (`attribution`), and writes `report` and `trace`.
"""
