"""The functions that a purge calls to erase each feature's data."""

from corpuscle.access import audit_log, directory_store
from corpuscle.agent.erasure import erase_saved_answers
from corpuscle.discovery.privilege import retention
from corpuscle.maintenance.purge import PurgeHooks
from corpuscle.review.erasure import erase_cached_responses, erase_job_results, erase_standing_questions
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.workspace.retired_versions import retire_purged_versions

PURGE_HOOKS = PurgeHooks(
    before_purge=retention.record_tagged_versions,
    erase_functions=(
        (ObjectPrefix.ANSWERS, erase_saved_answers),
        (ObjectPrefix.REVIEWS, erase_cached_responses),
        (ObjectPrefix.REVIEWS, erase_standing_questions),
        (ObjectPrefix.REVIEWS, erase_job_results),
        (ObjectPrefix.OUTBOX, directory_store.erase_pending_relocations),
        (ObjectPrefix.AUDIT, audit_log.redact_events),
        (ObjectPrefix.DISCOVERY, retention.erase_tag_notes),
    ),
    retire_versions=retire_purged_versions,
)
