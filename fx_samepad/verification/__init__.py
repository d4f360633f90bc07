"""`verify`: comparing a converted model with its original. Start at `verify`.

inputs      the sizes of inputs, and inputs of other sizes; export uses it too
variations  the sizes to try
outputs     the comparison of two results
rounding    makes a model round differently, which shows how large an error is harmless
"""
