"""Which modules to convert and what each becomes, with no trace of the whole model.

Start at `convert`, which walks the tree, and at `dispatch`, which a converted module calls.

    To choose:        scan (what a `forward` names), callers (what its ancestors rely on), refusals
    What it becomes:  layers, or converted (the subclass) with its stubs and a `conversion`
    At a call:        dispatch, proof_cache, programs (folds, size_checks, switches), scripting
    Afterwards:       results (the decisions), specialize
"""
