"""What can be learnt about the user's code and objects without running any of it.

user_code   the class and the `forward` that the user wrote
references  what an object refers to
library     which code is torch's or Python's, and which of that may run under capture
bytecode    the one file that reads opcodes and frames; start at `summarize`
"""
