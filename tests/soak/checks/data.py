"""What was stored or answered, also when it was large or the disk was full."""

import zlib
from collections import Counter

_TIME_TO_FIND_ROOM, _TIME_TO_WRITE_AGAIN = 15, 60


def every_acknowledged_write_is_there(evidence):
    store = evidence.read_back("store")
    for write in evidence.select("stored"):
        if store.get(write["key"]) != write["value"]:
            yield f"key {write['key']} holds {store.get(write['key'])!r}, not {write['value']!r}"
    counts = Counter(record["count"] for record in evidence.select("counted"))
    yield from (f"{times} increments returned {count}" for count, times in counts.items() if times > 1)
    if store.get("count", 0) < max(counts, default=0):
        yield f"the counter is at {store.get('count')}, but had reached {max(counts)}"


def every_caller_got_its_own_answer(evidence):
    for call in evidence.select("answered"):
        if call["answer"] != call["asked"][::-1]:
            yield f"the call with {call['asked']} was answered with {call['answer']}"


def large_values_came_back_whole(evidence):
    for call in evidence.select("large_answered"):
        if call["checksum"] != _stamped(call["sent"]):
            yield f"the answer to the large call at {call['at']:.2f} was changed"
    hauled = evidence.by_run("hauled")
    for run in evidence.select("accepted", route="haul"):
        if {record["checksum"] for record in hauled.get(run["run"], [])} != {_stamped(run["checksum"])}:
            yield f"the large payload of run {run['run']} was changed or lost"
    latest, in_doubt = None, set()  # a write that raised may take effect all the same
    for record in evidence.records:
        if record["what"] == "large_offered":
            in_doubt.add(record["checksum"])
        elif record["what"] == "large_stored":
            in_doubt.discard(latest := record["checksum"])
        elif record["what"] == "large_read" and record["checksum"] not in {latest, *in_doubt}:
            yield f"at {record['at']:.2f} the large key held {record['checksum']}, not {latest}"


def a_full_disk_only_refused_and_passed(evidence):
    """That it lost nothing is for the other checks. A refusal at any other time shows a leak of space."""
    fills = evidence.struck("fill_disk")
    for refusal in evidence.select("refused"):
        if refusal["error"] != "Unavailable":
            yield f"a full disk raised {refusal['error']}"
        if not any(fill["at"] <= refusal["at"] <= fill["until"] + _TIME_TO_FIND_ROOM for fill in fills):
            yield f"a write was refused at {refusal['at']:.2f}, long after the disk had been emptied"
    writes = [record["at"] for record in evidence.select("stored")]
    for emptied in (fill["until"] for fill in fills):
        if next((at for at in writes if at > emptied), emptied) > emptied + _TIME_TO_WRITE_AGAIN:
            yield f"nothing was stored for a minute after the disk was emptied at {emptied:.2f}"
    if not evidence.select("at_rest", takes_a_write=True):
        yield "the last parent took no write"


def _stamped(checksum):
    """That of the same value with the byte that the workers add."""
    return zlib.crc32(b"!", checksum)
