"""Running a `forward` down every path that its sizes can take. Start at `explore`.

explore       the runs that together cover every input
independence  the paths that only combine others, and need no run
checks        the same paths again, with one thing changed
runner        one run
states        what the code holds at each convolution of a run
"""
