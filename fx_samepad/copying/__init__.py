"""Leaving the user's model as it was. Start at `copies`.

copies      copies of a model; `aliases` makes their tensors, over the same memory
rollback    undoes a failed conversion in place, and what a trace wrote
rehearsal   runs a copy on example inputs
"""
