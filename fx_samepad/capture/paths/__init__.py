"""Running a `forward` down every path that its sizes and modes can take.

Start at `explore.run_every_path`.

    explore       the runs that together cover every input
    independence  the paths that only combine others, and need no run
    replay        the same paths again with real sizes, as a check
    runner        one run
    arguments     the kinds of call, each of which is explored apart
"""
