"""Integer geometry, proof and planning. Nothing here imports torch. Start at `plan`.

Sizes:      expr, sizes (the prover), periodic
An op:      geometry, kinds, ops
Planning:   plan, cost, eager, specialize, spell, and forms for what a runtime wants
Mirroring:  mirror, orient
The result: decision, refusal, combine, wording
"""
