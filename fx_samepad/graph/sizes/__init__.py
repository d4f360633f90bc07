"""What a graph shows of its tensors' sizes without being run. Start at `arithmetic`.

In any graph:                 shapes (ranks), arithmetic, propagation (through convolutions)
From torch.fx:                values (which nodes are tensors)
From export or from Dynamo:   recorded, fakes (recomputes those), recurrent
"""
