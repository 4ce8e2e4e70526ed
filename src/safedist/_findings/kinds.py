"""The kinds of report, and the sets of them that a decision depends on."""

RANK_STUCK = "rank-stuck"
RANK_FROZEN = "rank-frozen"
RANK_CRASHED = "rank-crashed"
RANK_DIED = "rank-died"
RANK_EXITED = "rank-exited"
COLLECTIVE_MISMATCH = "collective-mismatch"
DEADLOCK = "deadlock"
NO_PROGRESS = "no-progress"
TRANSPORT_STALL = "transport-stall"
MODEL_MISMATCH = "model-mismatch"
BAD_CONFIG = "bad-config"
INIT_INCOMPLETE = "init-incomplete"
TERMINATED = "terminated"
UNKNOWN = "unknown"

#: These kinds name no cause, so any other kind says more. The least telling comes last.
WITHOUT_CAUSE = (TERMINATED, UNKNOWN)
#: What others conclude of a rank that does not answer, without having seen its black box.
FROM_AFAR = (RANK_DIED, RANK_FROZEN, UNKNOWN)
#: The kinds that the culprit's own state shows, whatever the other ranks did.
SELF_EVIDENT = (RANK_CRASHED, RANK_DIED)
#: What a node's workers report when another node goes away.
ECHOES_OF_LOST_NODE = (*FROM_AFAR, TERMINATED, TRANSPORT_STALL)
#: What follows when ranks leave on an error that all of them have raised.
ECHOES_OF_SHARED_ERROR = (*WITHOUT_CAUSE, RANK_EXITED)
#: The kinds that come at the timeout, after which no rank has a right to go on.
AT_TIMEOUT = (RANK_STUCK, RANK_FROZEN, NO_PROGRESS, TRANSPORT_STALL, UNKNOWN)
#: The kinds from which a job cannot recover.
FINAL = (RANK_CRASHED, RANK_DIED, RANK_EXITED, TERMINATED)
