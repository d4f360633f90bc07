"""What can be learnt about the user's code and objects without running any of it.

user_code   the class and the `forward` that the user wrote
references  what an object refers to
liveness    which variables a function still needs during a call
mentions    what a function's code names
library     which code is torch's or Python's
"""
