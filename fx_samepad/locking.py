"""The lock that lets one thread at a time run a tracer.

torch.fx and `torch.export` patch torch for the whole process while they run, and so do we around
them. Two threads would each put back the other's patches, which would then stay for good.

A proof takes no lock: it patches nothing, and a tracer may wait for one on another thread.
"""

import threading

TRACER_LOCK = threading.RLock()
