"""The limits that a worker sets on its processes and calls, as causes of a restart."""

from mop.core.calls import Call
from mop.core.effects import Cause, Reason
from mop.core.policy import Policy
from worker_runtime.units import format_duration, format_size


def wear(policy: Policy, cycles: int, memory: int) -> Cause | None:
    if policy.max_memory is not None and memory > policy.max_memory:
        detail = f"{format_size(memory)} is over max_memory of {format_size(policy.max_memory)}"
    elif policy.max_cycles is not None and cycles >= policy.max_cycles:
        detail = f"reached max_cycles of {policy.max_cycles}"
    else:
        return None
    return Cause(Reason.RECYCLED, detail, keeps_schedule=True)


def overrun(call: Call) -> Cause:
    return Cause(Reason.TIMEOUT, f"{call.title} ran for longer than {format_duration(call.timeout or 0)}")
