"""Finding the rank that made a mismatched call, from every rank's description of its call."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shoal.core.call import Call, MessageCall
from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind

SAME_CALLS_ADVICE = "Every rank must make the same calls in the same order."
MULTIPLE_THREADS_ADVICE = (
    "This rank has just called the group from more than one thread. Ranks may order such calls differently, "
    "so use a separate group for each thread."
)
_MAX_DETAIL_LINES, _MAX_QUOTED_CALLS, _MAX_QUOTED_CONFLICTS = 8, 3, 4


class CallDescription(NamedTuple):
    """One rank's collective call at `call_index` in a group's sequence. `common_fields` must be equal on every rank.

    If the rank rejected the call's arguments, `common_fields` is empty and `text` is the reason.
    """

    call_index: int
    text: str
    common_fields: str = ""
    send_counts: Sequence[int] = ()
    recv_counts: Sequence[int] = ()

    @classmethod
    def from_call(cls, call_index: int, call: Call) -> "CallDescription":
        if call.kind == "rejection":
            return cls(call_index, call.detail)
        # The counts are common fields only in an in-place call. Other calls have their counts compared pair by pair.
        common_fields = call if call.is_in_place else (call.kind, call.dtype.name, call.op, call.root, call.detail)
        return cls(call_index, str(call), str(common_fields), call.send_counts, call.recv_counts)


def diagnose_mismatch(descriptions: dict[int, CallDescription], ranks: Sequence[int], group_name: str) -> Failure:
    """Return the failure that names the ranks whose calls differ from the majority's.

    `descriptions` are keyed by group rank, and omit unresponsive ranks. `ranks` maps group ranks to global ranks.
    """
    call_index = min(description.call_index for description in descriptions.values())
    call_label = f'call {call_index} of group "{group_name}"'
    calls = {
        rank: call
        for rank, call in sorted(descriptions.items())
        if call.call_index == call_index and call.common_fields
    }

    def make_failure(group_ranks: Sequence[int], action: str, advice: str = SAME_CALLS_ADVICE) -> Failure:
        callers_by_text: dict[str, list[int]] = {}
        for group_rank, call in calls.items():
            if group_rank not in group_ranks:
                callers_by_text.setdefault(call.text, []).append(ranks[group_rank])
        details = [f"{format_ranks(callers).capitalize()} called {text}." for text, callers in callers_by_text.items()]
        is_every_call_known = len(calls.keys() | group_ranks) == len(ranks)
        if len(callers_by_text) == 1 and is_every_call_known and len(ranks) - len(group_ranks) > 1:
            details = [f"The other ranks called {next(iter(callers_by_text))}."]
        faulty_ranks = [ranks[group_rank] for group_rank in group_ranks]
        cause = f"{format_ranks(faulty_ranks)} {action}"
        return Failure(FailureKind.CALL_MISMATCH, faulty_ranks, cause, advice, details[:_MAX_DETAIL_LINES])

    if rejecting_ranks := sorted(descriptions.keys() - calls.keys()):
        action = f"refused {call_label}: {descriptions[rejecting_ranks[0]].text}"
        return make_failure(rejecting_ranks, action, "Fix that rank's arguments: those of the other ranks are valid.")
    majority_fields = Counter(call.common_fields for call in calls.values()).most_common(1)[0][0]
    if minority := [group_rank for group_rank, call in calls.items() if call.common_fields != majority_fields]:
        distinct_texts = list(dict.fromkeys(calls[group_rank].text for group_rank in minority))
        failure = make_failure(minority, f"called {' and '.join(distinct_texts[:_MAX_QUOTED_CALLS])} as {call_label}")
        is_tie = 2 * len(minority) == len(calls)
        return failure.add_details("Neither call is in the majority, so either may be wrong.") if is_tie else failure
    conflicts = [
        (sender, receiver)
        for sender in calls
        for receiver in calls
        if calls[sender].send_counts[receiver] != calls[receiver].recv_counts[sender]
    ]
    if not conflicts:
        unresponsive_ranks = sorted(set(range(len(ranks))) - descriptions.keys())
        return make_failure(unresponsive_ranks, f"made a different call as {call_label}")
    # The faulty rank is the one that disagrees with the most peers. A tie selects the sender.
    conflict_counts = Counter(group_rank for pair in conflicts for group_rank in pair)
    sender_counts = Counter(sender for sender, _ in conflicts)
    faulty_rank = max(conflict_counts, key=lambda rank: (conflict_counts[rank], sender_counts[rank], rank))
    details = [
        f"Rank {ranks[sender]} sends {calls[sender].send_counts[receiver]} elements to rank {ranks[receiver]}, "
        f"which expects {calls[receiver].recv_counts[sender]}."
        for sender, receiver in conflicts[:_MAX_QUOTED_CONFLICTS]
    ]
    action = f"called {calls[faulty_rank].text} with mismatched counts as {call_label}"
    advice = "What each rank sends must be what its peer expects. Blocks of different lengths need explicit counts."
    return make_failure([faulty_rank], action, advice).add_details(*details)


def make_message_mismatch_failure(
    sender: int, receiver: int, payload_text: str, tag: int, receive: MessageCall, group_name: str
) -> Failure:
    """Describe a message whose dtype or length differs from the `receive` that it matched. Ranks are global ranks."""
    cause = f'rank {sender} sent {payload_text} with tag {tag} in group "{group_name}"'
    advice = "A message must have the dtype and the number of elements of the buffer that receives it."
    return Failure(FailureKind.CALL_MISMATCH, [sender], cause, advice, [f"Rank {receiver} called {receive}."])
