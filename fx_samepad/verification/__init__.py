"""`verify`: comparing a converted model with its original. Start at `verify`.

variations  the sizes to try
outputs     the comparison of two results
rounding    makes a model round differently, which shows how large an error is harmless
"""
