"""Running a model on an input that arrives piece by piece, with the cuts and kernels of `chunks`.

Start at `stream`, and then read `flow`.

Once a model:  capture (Dynamo's graph at any length), lengths, flow (the cut of each op), constants
Each caller:   session, for `push` and `finish`
The step:      schedule (each tensor's delay and history), step and fronts (its code), module
Around them:   model (what copies share), measures and report, refusals, pools
"""
