"""Counts what became of drafted tokens, for a reply's `usage` and for the metrics."""

from dataclasses import dataclass

from trifocal_proto import generate_pb2 as pb
from trifocal_router.telemetry import metrics

_PREDICTED = pb.DRAFT_SOURCE_PREDICTION, pb.DRAFT_SOURCE_TEXT_LAYER  # what the request has said of its answer


@dataclass(slots=True)
class DraftCounts:
    """One request's drafted tokens."""

    accepted: int = 0  # from any source
    rejected: int = 0
    accepted_predicted: int = 0
    rejected_predicted: int = 0
    broke_grammar: bool = False  # perhaps: its lexer passed a limit, and the request goes on without drafts

    def add(self, token: pb.Token) -> None:
        if token.drafted_from:
            metrics.ACCEPTED_DRAFTS[token.drafted_from].inc()
            self.accepted += 1
            self.accepted_predicted += token.drafted_from in _PREDICTED
        self.rejected += len(token.rejected_from)
        for source in set(token.rejected_from):
            count = token.rejected_from.count(source)
            metrics.REJECTED_DRAFTS[source].inc(count)
            if source in _PREDICTED:
                self.rejected_predicted += count
