import time


def until(condition, timeout_s=30):
    """Waits for something in another process, which has no event to wait on."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value
