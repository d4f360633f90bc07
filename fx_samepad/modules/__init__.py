"""Which modules to convert and what each becomes, with no trace of the whole model.

Start at `convert`, which walks the tree.

    To choose:        scan (what a `forward` names), callers (what its ancestors rely on),
                      proof_cache, refusals
    What it becomes:  layers, generated (with folds, codegen and argument_guards)
    Afterwards:       changes (the decisions), specialize
    For a trace:      tracing, frozen, arguments
    To leave the user's model whole:  copies, aliases, rollback
"""
