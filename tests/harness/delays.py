"""For scripts: a rank that is held up inside torch, as on a host that is short of CPU."""

import time

from torch.distributed import distributed_c10d

#: Long enough for the job to be judged meanwhile.
SECONDS = 4


def return_late(owner, name):
    """Call this before `init`. Once the result is called, the method returns late."""
    original, is_late = getattr(owner, name), []

    def method(*args, **kwargs):
        result = original(*args, **kwargs)
        time.sleep(SECONDS if is_late else 0)
        return result

    # The delay stands for one inside torch. The script's own code there would be no wait at all.
    method.__code__ = method.__code__.replace(co_filename=distributed_c10d.__file__)
    setattr(owner, name, method)
    return lambda: is_late.append(True)
