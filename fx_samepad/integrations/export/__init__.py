"""From a model to the program that one runtime wants. Start at `driver`, then read `stages`.

The targets:      target, targets, coreml, litert
Before the pass:  capturing, value_checks, divisors, normalize
After it:         spelling, size_check, memory_formats
A program:        programs, lifted
"""
